"""Turns Python functions into calls on an evaluator, and gives a module methods that start one. It knows no layer.

`source` finds a function's syntax tree, `syntax` rewrites it with the help of `liveness`, and `functions` keeps the
result for each code object. `classes` gives a block a subclass whose methods are `entries` into that code.
"""
