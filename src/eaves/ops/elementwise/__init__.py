"""`activation(x + bias) * factor + skip` and rotary embedding, which are private to `convert`."""
