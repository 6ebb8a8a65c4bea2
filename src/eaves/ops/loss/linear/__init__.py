"""The losses of a linear layer's result, which exists only one block of rows at a time."""
