"""Replays a model from CUDA graphs, for `convert(model, graph=True)`.

A call goes through these files in turn:

- `replayer.py` receives it, and decides whether to trace, to replay, or to run the model's own code.
  `conditions.py` tells it which calls are alike, and which can never be replayed.
- `trace.py` has Dynamo turn the code into a graph of operations. Dynamo guards what the code read and repeats what it
  wrote, and `code_guard.py` guards the code itself.
- `program.py` checks that a CUDA graph can stand for those operations, `simplify.py` and `attention.py` edit a few
  of them, and `interpreter.py` runs them with the fusions of `convert`.
- `captures.py` chooses the memory pool, and `capture.py` records forward and backward in it. Meanwhile
  `substitutes.py` puts faster kernels in the place of some of PyTorch's.
- `call.py` launches a capture and joins its results to autograd.

Only `cuda.py` calls CUDA, as a `Recorder`. The tests put a recorder for the CPU in its place.
"""

from eaves.nn.replay.replayer import attach, detach
from eaves.nn.replay.report import notes, statuses

__all__ = ["attach", "detach", "notes", "statuses"]

attach.__module__ = __name__  # Stored pickles call it by this name.
