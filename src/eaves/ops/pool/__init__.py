"""Max and average pooling of channels-last images. Only `convert` uses it, and only on a GPU."""
