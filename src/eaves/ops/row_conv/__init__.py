"""Row convolution: a depthwise filter along time, over packed or padded sequences."""
