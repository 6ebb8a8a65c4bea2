"""The front end for PyTorch tensors. `operator.py` builds each declared operation's forms from the other modules."""
