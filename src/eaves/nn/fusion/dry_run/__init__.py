"""What the next call of a model would run on Eaves: the decisions of the real window and rules, with nothing computed.

`interpreter` follows rewritten code, `evaluator` and `window` stand in for the real ones, and `prediction` starts them
on a model.
"""
