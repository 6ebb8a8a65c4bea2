"""Stream a signal through a lookahead layer in chunks of any length, and compare with the offline result.

The layer is that of Deep Speech 2: each frame sees the 19 after it, so the stream answers 19 frames late.
"""

import sys

import numpy as np

import eaves

FRAMES, WIDTH, CONTEXT = 300, 256, 20

random = np.random.default_rng(0)
signal = random.standard_normal((FRAMES, WIDTH), np.float32)
weight = random.standard_normal((CONTEXT, WIDTH), np.float32) / CONTEXT**0.5

stream = eaves.RowConvStream(weight, lookback=0)
pieces = []
for chunk in np.split(signal, [8, 16, 48, 49, 120, 256]):
    pieces.append(stream.push(chunk))
    print(f"push  {len(chunk):3} in, {len(pieces[-1]):3} out")
pieces.append(stream.flush())
print(f"flush {0:3} in, {len(pieces[-1]):3} out")

is_equal = np.array_equal(np.concatenate(pieces), eaves.row_conv(signal, weight, lookback=0))
print(f"The {FRAMES} streamed frames {'equal the offline ones, bit for bit' if is_equal else 'are wrong'}.")
sys.exit(0 if is_equal else 1)
