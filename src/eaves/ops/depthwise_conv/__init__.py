"""Depthwise convolution in one to three dimensions."""
