"""The other libraries that Eaves is timed beside.

A peer is a function from a trial to its contenders: the ordinary ways to write the layer with that library. The fastest
counts. There are none where the library does not offer the layer.
"""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import NamedTuple

from eaves.bench.devices.base import Device
from eaves.bench.trial import Contender, Trial


class Peer(NamedTuple):
    function: str
    backends: tuple[str, ...]
    packages: tuple[str, ...] = ()

    def runs_on(self, device: Device) -> bool:
        has_its_arrays = device.has_tensors or "torch" not in self.packages
        return device.backend in self.backends and has_its_arrays and all(map(find_spec, self.packages))

    def load(self) -> Callable[[Trial], list[Contender]]:
        return resolve_name(f"{__name__}.{self.function}")


PEERS = {
    "torch": Peer("pytorch:eager", ("cpu", "cuda"), ("torch",)),
    "compile": Peer("pytorch:compiled", ("cpu", "cuda"), ("torch",)),
    "cudnn": Peer("cudnn:contenders", ("cuda",), ("torch",)),
    "fla": Peer("fla:contenders", ("cuda",), ("torch", "fla")),
    "onnxruntime": Peer("onnx_runtime:contenders", ("cpu",), ("onnx", "onnxruntime")),
    "numpy": Peer("numpy:contenders", ("cpu",)),
}


def choose_peers(device: Device, names: Sequence[str] | None = None) -> list[str]:
    """By default all that can run, with NumPy only in the absence of PyTorch."""
    usable = [name for name, peer in PEERS.items() if peer.runs_on(device)]
    if names is None:
        return [name for name in usable if name != "numpy" or "torch" not in usable]
    for name in names:
        if name not in usable:
            choices = ", ".join([*usable, "none"])
            raise ValueError(
                f"The peer {name!r} cannot run here. Choose from {choices}, or install eaves[torch,bench]."
            )
    return list(names)
