"""Compare the CPU kernels' speed under Wine with that on Linux, on arrays of some megabytes.

    EAVES_WINE=/tmp/wine python tools/compare_wine.py 64

The two systems take turns, and each call's least time counts. Results go to arrays that exist already, since a fresh
one would measure Wine's page faults. The norms' backward has no `out`, so it makes only the weight's gradient.
"""

import json
import math
import subprocess
import sys
import time
import timeit
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import eaves

ROUNDS, SECONDS = 4, 2.0
SHAPE = (4 * int(sys.argv[1]), 64, 1024)


def calls():
    # The results of Eaves are aligned alike on both systems, which NumPy's own arrays are not.
    x, dy, out = map(eaves.log_softmax, np.random.default_rng(0).standard_normal((3, *SHAPE), np.float32))
    weight, taps, target = np.ones(SHAPE[1], np.float32), x[0, :20].copy(), np.zeros(SHAPE[:2], np.int64)
    y, (loss, of_loss) = eaves.softmax(x), eaves.cross_entropy(x, target, -1, return_saved=True)
    batch_norm = partial(eaves.batch_norm, x, weight=weight, activation="relu", out=out)
    group_norm = partial(eaves.group_norm, x, 8, weight, activation="silu", out=out)
    of_batch_norm, of_group_norm = (norm(return_saved=True)[1] for norm in (batch_norm, group_norm))
    return {
        "softmax": partial(eaves.softmax, x, out=out),
        "softmax backward": partial(eaves.softmax_backward, dy, y, out=out),
        "cross entropy": partial(eaves.cross_entropy, x, target, -1),
        "cross entropy backward": partial(eaves.cross_entropy_backward, loss, x, of_loss, out=out),
        "LRN": partial(eaves.lrn, x, out=out),
        "LRN backward": partial(eaves.lrn_backward, dy, x, out=out),
        "batch norm": batch_norm,
        "batch norm backward": partial(eaves.batch_norm_backward, dy, x, of_batch_norm, wrt=["weight"]),
        "group norm": group_norm,
        "group norm backward": partial(eaves.group_norm_backward, dy, x, of_group_norm, wrt=["weight"]),
        "row convolution": partial(eaves.row_conv, x, taps, lookback=0, out=out),
        "row convolution backward": partial(eaves.row_conv_backward, dy, x, taps, lookback=0, out=[out]),
    }


def least_seconds(calls):
    """The calls take short turns too, so that a slow spell of the machine cannot cover all the runs of one."""
    for call in calls.values():
        call()
    least, deadline = dict.fromkeys(calls, math.inf), time.perf_counter() + SECONDS
    while time.perf_counter() < deadline:
        for name, call in calls.items():
            least[name] = min(least[name], *timeit.repeat(call, number=1, repeat=5))
    return least


def compare():
    pythons = sys.executable, Path(__file__).parents[1] / ".ci" / "wine"
    arguments = __file__, sys.argv[1], "measure"
    rounds = [
        [json.loads(subprocess.check_output([python, *arguments]).splitlines()[-1]) for python in pythons]
        for _ in range(ROUNDS)
    ]
    linux, wine = ({name: min(run[name] for run in runs) for name in runs[0]} for runs in zip(*rounds, strict=True))
    print(f"{'':26}{'Linux, ms':>10}{'Wine, ms':>10}{'ratio':>7}")
    for name in linux:
        print(f"{name:26}{linux[name] * 1e3:10.3f}{wine[name] * 1e3:10.3f}{wine[name] / linux[name]:7.2f}")
    print(f"{'geometric mean':46}{geometric_mean(wine[name] / linux[name] for name in linux):7.2f}")


if __name__ == "__main__":
    if sys.argv[2:] == ["measure"]:
        print(json.dumps(least_seconds(calls())))
    else:
        compare()
