"""Where the GPU's time goes in a step, by kind of operation."""

import re
from collections import Counter
from collections.abc import Callable, Mapping

import torch

_KINDS = {
    "Eaves": r"^eaves_",
    "Inductor": r"^triton_",
    "attention": r"flash|fmha|sdpa",
    "depthwise": r"depthwise|_c1_k1_|grouped_direct",
    "convolution": r"conv(?!ert)|fprop|dgrad|wgrad|nchwToNhwc|nhwcToNchw|nhwcAddPadding",
    "matrices": r"gemm|gemv|nvjet|cutlass|cublas|splitK",
    "optimizer": r"multi_tensor_apply",
    "norms": r"batch_?norm|bn_fw|bn_bw|layer_?norm|group_?norm|RowwiseMoments|GammaBeta|InternalGradients",
    "softmax": r"softmax|nll_loss",
    "pooling": r"pool",
    "activations": r"gelu|silu|threshold|clamp|sigmoid|hardswish|hardtanh|tanh",
    "copies": r"copy|memcpy|memset|fill",
    "sums": r"reduce_kernel",
    "adds": r"Functor\w*_add",
    "products": r"MulFunctor|DivFunctor",
}
"""The first pattern that a kernel's name matches, in any case, gives its kind."""


def kind_of(kernel: str) -> str:
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, kernel, re.IGNORECASE)), "other")


def seconds_by_kernel(step: Callable[[], object]) -> dict[str, float]:
    """The profiler slows all later launches of the process, so this must be its last measurement."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    return {each.key: each.self_device_time_total / 1e6 for each in profile.key_averages() if each.device_time_total}


def by_kind(seconds: Mapping[str, float]) -> dict[str, float]:
    """The kernels' seconds, added up for each kind. The largest comes first."""
    totals: Counter[str] = Counter()
    for kernel, each in seconds.items():
        totals.update({kind_of(kernel): each})
    return dict(totals.most_common())
