"""Runs the layers of a model on Eaves, and fuses each with the steps round it, in whichever `forward` they lie.

Rewritten code hands its calls to an `evaluator`, which turns those that it knows into `operations`. The `window` holds
an operation back until its result is needed, and offers each new one to the `rules`. `dry_run` does the same without
data, for `summary` and for `blocks`, which chooses the modules that get rewritten methods.
"""
