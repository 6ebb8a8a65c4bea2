"""Bilinear and nearest resizing of images."""
