"""Train a small network on handwritten digits with NumPy arrays and all four layers, forward and backward.

Each 8 by 8 image is read as a sequence of 8 rows:

    linear -> row convolution -> batch norm + ReLU -> LRN -> linear -> log softmax
"""

import sys

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import eaves

WIDTH, EPOCHS, BATCH, LEARNING_RATE, GOAL = 64, 20, 32, 0.05, 0.95
LRN = {"size": 5, "alpha": 1.0, "channel_axis": -1}

random = np.random.default_rng(0)
parameters = {
    "embed": random.standard_normal((8, WIDTH), np.float32),
    "taps": random.standard_normal((3, WIDTH), np.float32),  # the row above, this row and the row below
    "gain": np.ones(WIDTH, np.float32),
    "shift": np.zeros(WIDTH, np.float32),
    "classify": 0.01 * random.standard_normal((8 * WIDTH, 10), np.float32),
}
running_mean, running_var = np.zeros(WIDTH, np.float32), np.ones(WIDTH, np.float32)


def network(images, training):
    """Return the log probability of each digit, and a function from its gradient to the parameters' gradients."""
    embed, taps, gain, shift, classify = parameters.values()
    rows = images @ embed  # (batch, time, width)
    mixed = eaves.row_conv(rows, taps, lookback=1)
    active, saved = eaves.batch_norm(
        mixed, running_mean, running_var, gain, shift, training, channel_axis=-1, activation="relu", return_saved=True
    )
    features = eaves.lrn(active, **LRN).reshape(len(images), -1)
    log_probabilities = eaves.log_softmax(features @ classify)

    def backward(dy):
        dlogits = eaves.log_softmax_backward(dy, log_probabilities)
        dactive = eaves.lrn_backward((dlogits @ classify.T).reshape(active.shape), active, **LRN)
        norm = eaves.batch_norm_backward(dactive, mixed, saved)
        conv = eaves.row_conv_backward(norm.dx, rows, taps, lookback=1)
        return {
            "embed": images.reshape(-1, 8).T @ conv.dx.reshape(-1, WIDTH),
            "taps": conv.dweight,
            "gain": norm.dweight,
            "shift": norm.dbias,
            "classify": features.T @ dlogits,
        }

    return log_probabilities, backward


digits = load_digits()
train_images, test_images, train_labels, test_labels = train_test_split(
    digits.images.astype(np.float32) / 16, digits.target, stratify=digits.target, random_state=0
)
velocities = dict.fromkeys(parameters, 0)

for epoch in track(range(EPOCHS), "Training (the first epoch compiles the kernels)", transient=True):
    losses = []
    for batch in np.array_split(random.permutation(len(train_images)), len(train_images) // BATCH):
        log_probabilities, backward = network(train_images[batch], training=True)
        dy = -np.eye(10, dtype=np.float32)[train_labels[batch]] / len(batch)  # of the mean cross entropy
        losses.append((dy * log_probabilities).sum())
        for name, gradient in backward(dy).items():
            velocities[name] = 0.9 * velocities[name] + gradient
            parameters[name] -= LEARNING_RATE * (1 - epoch / EPOCHS) * velocities[name]

    accuracy = np.mean(network(test_images, training=False)[0].argmax(-1) == test_labels)
    print(f"epoch {epoch + 1:2}   loss {np.mean(losses):.4f}   held-out accuracy {accuracy:.1%}")

print(f"\n{accuracy:.1%} of {len(test_labels)} held-out digits were read correctly.\n")
if accuracy < GOAL:
    sys.exit(f"That is short of {GOAL:.0%}, so something is wrong. `eaves check` may say what.")
