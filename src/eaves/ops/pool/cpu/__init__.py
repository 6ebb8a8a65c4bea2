"""The CPU kernel of pooling."""
