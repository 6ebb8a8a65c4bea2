"""Where workloads come from: a JSON file, or a named sweep."""

import json
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatch
from math import prod
from pathlib import Path

from eaves.bench.layers import Workload, name_of
from eaves.runtime.dtypes import BY_NAME

PACKAGED = Path(__file__).with_name("workloads.json")
CHECKS = PACKAGED.with_name("checks.json")  # small, with every layer in every type

# Powers of two, their awkward neighbours, and the vocabularies of well-known models.
SOFTMAX_WIDTHS = (
    *(2, 3, 5, 8, 13, 16, 21, 32, 49, 64, 100, 128, 197, 256, 385, 512, 777, 1024, 1025, 2048, 3001, 4096, 5003),
    *(8192, 12289, 16384, 20001, 32768, 50257, 65536, 100_003, 128_256, 151_936, 200_019, 262_144, 500_009, 1_000_000),
)
ROW_CONV_CONTEXTS = (1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 20, 24, 32, 33, 48, 64, 65, 80, 96, 128)


def load_workloads(path: Path, is_gpu: bool) -> list[Workload]:
    """The file lists workloads under "cuda" for a GPU, through CUDA or OpenCL, and under "cpu" for a processor."""
    key, lists = "cuda" if is_gpu else "cpu", json.loads(path.read_text())
    if key not in lists:
        raise ValueError(f"{path} has no list of workloads under {key!r}.")
    return lists[key]


def sweep_workloads(name: str, is_gpu: bool) -> list[Workload]:
    if name not in SWEEPS:
        raise ValueError(f"The sweep is {name!r}, and should be one of {', '.join(SWEEPS)}.")
    return list(SWEEPS[name]((256 if is_gpu else 64) << 20))


def select(workloads: list[Workload], patterns: Sequence[str]) -> list[Workload]:
    """Those whose name matches any glob, or whose `op` does. No patterns select all."""

    def matches(workload: Workload, pattern: str) -> bool:
        return any(fnmatch(workload.get(key, ""), pattern) for key in ("name", "op"))

    for pattern in patterns:
        if not any(matches(workload, pattern) for workload in workloads):
            names = ", ".join(name_of(workload) for workload in workloads)
            raise ValueError(f"No workload matches {pattern!r}. There are: {names}.")
    return [workload for workload in workloads if any(matches(workload, pattern) for pattern in patterns or ["*"])]


def _batch_of(size: int, name: str, op: str, sample: Sequence[int], dtype: str, /, **options: object) -> Workload:
    """As many samples as fill `size` bytes."""
    batch = max(1, size // (prod(sample) * BY_NAME[dtype].itemsize))
    return {"name": name, "op": op, "shape": [batch, *sample], "dtype": dtype, **options}


def _packed(size: int, name: str, shortest: int, longest: int, **options: object) -> Workload:
    """As many float32 sequences as fill `size` bytes."""
    width = 1024
    sequences = max(1, round(size / (width * 4 * (shortest + longest) / 2)))
    lengths = {"sequences": sequences, "shortest": shortest, "longest": longest}
    return {"name": name, "op": "row_conv", **lengths, "width": width, "context": 20, "lookback": 0, **options}


def _softmax_widths(size: int) -> Iterator[Workload]:
    for dtype in ("float32", "bfloat16"):
        for width in SOFTMAX_WIDTHS:
            yield _batch_of(size, f"softmax-{dtype}-{width}", "softmax", [width], dtype, series=dtype, position=width)


def _row_conv_contexts(size: int) -> Iterator[Workload]:
    for dtype in ("float32", "bfloat16"):
        for context in ROW_CONV_CONTEXTS:
            name = f"rowconv-{dtype}-{context}"
            yield _packed(size, name, 200, 1600, context=context, dtype=dtype, series=dtype, position=context)


def _row_conv_shapes(size: int) -> Iterator[Workload]:
    half_of_the_rows = size // (1024 * 4 * 2)
    yield _packed(size, "rowconv-mixed", 200, 1600)
    yield _packed(size, "rowconv-two-long", half_of_the_rows, half_of_the_rows)
    yield _packed(size, "rowconv-many-short", 20, 40)
    causal = {"context": 4, "lookback": 3}
    mamba = {"layout": "transposed", **causal}
    yield _batch_of(size, "rowconv-padded", "row_conv", [2048, 2048], "bfloat16", **causal)
    yield _batch_of(size, "rowconv-transposed", "row_conv", [2048, 2048], "bfloat16", **mamba)
    yield _batch_of(size, "rowconv-mamba", "row_conv", [2048, 2048], "bfloat16", bias=True, activation="silu", **mamba)
    for model, context in (("conformer", 31), ("quartznet", 51)):
        centred = {"layout": "transposed", "context": context, "lookback": context // 2}
        yield _batch_of(size, f"rowconv-{model}", "row_conv", [1001, 512], "float32", **centred)


def _batch_norm_shapes(size: int) -> Iterator[Workload]:
    def workload(name: str, sample: Sequence[int], dtype: str, **options: object) -> Workload:
        return _batch_of(size // 2, f"bn-{name}", "batch_norm", sample, dtype, **{"activation": "relu", **options})

    for suffix, layout, dtype in (("nchw", "contiguous", "float32"), ("nhwc", "channels_last", "bfloat16")):
        for channels in (3, 65, 144):
            yield workload(f"{channels}-channels-{suffix}", [channels, 56, 56], dtype, layout=layout)
        yield workload(f"17x17-{suffix}", [768, 17, 17], dtype, layout=layout)
        yield workload(f"silu-{suffix}", [96, 56, 56], dtype, layout=layout, activation="silu")
    yield workload("blocked-16c", [16, 28, 28, 16], "float32", channel_axis=[1, 4])
    yield workload("blocked-16n16c", [16, 28, 28, 16, 16], "float32", channel_axis=[1, 5])


def _lrn_shapes(size: int) -> Iterator[Workload]:
    for suffix, layout in (("nchw", "contiguous"), ("nhwc", "channels_last")):
        yield _batch_of(size, f"lrn-3-channels-{suffix}", "lrn", [3, 224, 224], "float32", layout=layout)
        yield _batch_of(size, f"lrn-any-beta-{suffix}", "lrn", [96, 55, 55], "float32", layout=layout, beta=0.6)
        for region in ("across", "within"):
            for window in (3, 5, 7, 9):
                name = f"lrn-{region}-{window}-{suffix}"
                yield _batch_of(size, name, "lrn", [96, 55, 55], "float32", layout=layout, size=window, region=region)


# Each takes the bytes in one tensor. Workloads with a `series` and a `position` are charted as lines.
SWEEPS: dict[str, Callable[[int], Iterator[Workload]]] = {
    "softmax-widths": _softmax_widths,
    "rowconv-contexts": _row_conv_contexts,
    "rowconv-shapes": _row_conv_shapes,
    "bn-shapes": _batch_norm_shapes,
    "lrn-shapes": _lrn_shapes,
}
