"""What the next call of a model would run on Eaves: the decisions of the real window and rules, with nothing computed.

`interpreter` follows rewritten code, `evaluator` stands in for the real one, and `prediction` starts them on a model.
"""
