"""Times whole models: eager, under `torch.compile`, and after `eaves.nn.convert`.

`catalog.py` lists the models. Each variant of a model runs in a process of its own, which is `worker.py`.
`comparison.py` starts those processes and has them take turns, and `results.py` holds what they measured.
`variant.py` has the step that is timed. `survey.py` is a quicker comparison of all the models, one process for each.
"""
