"""Plan every call for one back end, and print the launches as JSON.

The calls go through the public functions on NumPy arrays, whose device is replaced by one that runs nothing. So this
file uses little of Eaves' insides, and works on old commits too.
"""

import json
import sys
from dataclasses import astuple, fields, replace
from typing import Any
from unittest import mock

from eaves.runtime.cpu.device import processor
from eaves.runtime.plan import Launch, Target
from eaves.runtime.view import View
from plans.calls import CALLS
from plans.code import fingerprints

H100 = {
    "backend": "cuda",
    "name": "H100",
    "cache_bytes": 50 << 20,
    "units": 132,
    "max_threads": 1024,
    "shared_bytes": 227 << 10,
    "arch": 90,
    "max_cluster": 16,
}
OPENCL = {"backend": "opencl", "name": "OpenCL", "cache_bytes": 4 << 20, "units": 32, "subgroups": True}
_MOST_SLOTS = 100


class IdleDevice:
    """It only notes each launch that it should run, with the values of that call's scalars."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.launches: list[Launch] = []

    def bind(self, launches: list[Launch], *_: Any) -> Any:
        def run(words: list[Any], _: Any) -> None:
            first_slot = _MOST_SLOTS * len(self.launches)

            def resolved(argument: Any) -> Any:
                if isinstance(argument, View):  # Forward and backward each count their slots from 0.
                    return replace(argument, slot=first_slot + argument.slot)
                return words[argument.slot] if type(argument).__name__ == "Scalar" else argument

            for launch in launches:
                arguments = {name: resolved(argument) for name, argument in launch.arguments.items()}
                self.launches.append(replace(launch, arguments=arguments))

        return run


def target_of(backend: str) -> Target:
    if backend == "cpu":
        return processor().target
    limits = {"cuda": H100, "opencl": OPENCL}[backend]
    # An older tree knows fewer limits.
    return Target(**{field.name: limits[field.name] for field in fields(Target) if field.name in limits})


def describe(launches: list[Launch], codes: dict[int, str]) -> list[dict[str, Any]]:
    """The launches without the names of their arguments. Arrays are numbered in the order of their first use."""
    numbers: dict[int, int] = {}

    def value(argument: Any) -> str:
        if not isinstance(argument, View):
            return repr(tuple(argument) if isinstance(argument, tuple) else argument)
        number = numbers.setdefault(argument.slot, len(numbers))
        return f"array {number}+{argument.offset} {argument.dtype} {argument.shape} {argument.strides}"

    return [
        {
            "kernel": launch.kernel,
            "geometry": astuple(launch.geometry),
            "arguments": sorted(map(value, launch.arguments.values())),
            "code": codes.get(id(launch)),
        }
        for launch in launches
    ]


def main(backend: str, mode: str, *layers: str) -> None:
    device = IdleDevice(target_of(backend))
    planned: dict[str, list[Launch]] = {}
    errors: dict[str, str] = {}
    with mock.patch("eaves.runtime.cpu.device.processor", return_value=device):
        for layer in layers or CALLS:
            for call in CALLS[layer]():
                device.launches = []
                try:
                    call.run()
                    planned[f"{layer} {call}"] = device.launches
                except (TypeError, ValueError, AttributeError, ImportError) as error:
                    # An older tree may lack the function or the option, and the CPU has no pooling.
                    errors[f"{layer} {call}"] = f"{type(error).__name__}: {error}"
    every_launch = [launch for launches in planned.values() for launch in launches]
    codes = {}
    if mode == "code":
        codes = dict(zip(map(id, every_launch), fingerprints(every_launch, device.target), strict=True))
    json.dump({name: describe(launches, codes) for name, launches in planned.items()} | errors, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
