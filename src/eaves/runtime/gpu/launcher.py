"""All of a call's CUDA launches in one native function, since from Python each costs the host half as much again.

The function reads a table of words, and builds each kernel's arguments on its stack. So it needs no lock.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from eaves.runtime import symbolic, system
from eaves.runtime.arrays.kind import Runner
from eaves.runtime.cpu.compiler import compiler
from eaves.runtime.cpu.simd import Array, Value, Var, intrinsic, local_array, loop, when, where
from eaves.runtime.cpu.simd.entry import Words, begin
from eaves.runtime.cpu.simd.value import I32, I64, Emitter
from eaves.runtime.dtypes import DType, float32, int64
from eaves.runtime.plan import Scalar
from eaves.runtime.view import View, ceil_div

_DRIVER_FUNCTIONS = ("cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuLaunchKernelEx")
_MOST_PARAMETERS = 64
_NO_SLOT = -1
_STATUSES = 1 << 16  # A failure returns its status, plus this for each launch before it.
_CONFIG_WORDS, _STREAM_WORD = 7, 4  # Of a CUlaunchConfig.
# The function's argument: at which of its words the table starts, the stream, the word in each slot, the values that
# the table points to by their word, and then the table.
_TABLE, _STREAM, _SLOTS = range(3)


@dataclass(frozen=True)
class KernelCall:
    function: int
    config: bytes
    """A `CUlaunchConfig`. Its stream is filled in at each launch."""
    parameters: Sequence[View | Scalar | bytes]
    real: DType
    """The type in which the kernel takes a `Scalar`."""


class Launcher:
    def __init__(self, driver: Any, fail: Callable[[int, int], None]) -> None:
        """`driver` is the CUDA library, as ctypes loads it. `fail` gets a status and how many launches succeeded."""
        imports = {name: system.address_of(getattr(driver, name)) for name in _DRIVER_FUNCTIONS}
        (address,) = compiler().load(_emit, None, _emit, ["launch"], imports)
        # Undeclared, the argument's bytes pass as a pointer without a conversion.
        self._launch, self._fail = ctypes.CFUNCTYPE(ctypes.c_int)(address), fail

    def bind(self, context: int, calls: Sequence[KernelCall], slot_codes: str) -> Runner:
        table, codes = [context, len(calls)], list(slot_codes)
        values: list[bytes] = []
        end = _SLOTS + len(codes)

        def place(value: bytes) -> int:
            nonlocal end
            start, size = end, len(symbolic.example(value))
            values.extend((value, bytes(-size % 8)))
            end += ceil_div(size, 8)
            return start

        for call in calls:
            assert len(call.parameters) <= _MOST_PARAMETERS
            table += call.function, place(call.config), len(call.parameters)
            for parameter in call.parameters:
                if isinstance(parameter, View):
                    table += parameter.slot, parameter.offset
                elif isinstance(parameter, Scalar):
                    table += parameter.slot, 0
                    # The kernel reads the start of the slot's word, so that must hold the value in the kernel's type.
                    codes[parameter.slot] = "f4x" if call.real == float32 else "d"
                else:
                    table += _NO_SLOT, place(parameter)
        launch, fail, pack = self._launch, self._fail, struct.Struct(f"{_SLOTS}Q{''.join(codes)}").pack

        def run(rest: bytes, addresses: Sequence[int], stream: int) -> None:
            outcome = launch(pack(end, stream, *addresses) + rest)
            if outcome:
                launched, status = divmod(outcome, _STATUSES)
                fail(status, launched)

        return symbolic.partial(run, symbolic.joined([*values, *(symbolic.pack("q", word) for word in table)]))


def _emit() -> str:
    module = ir.Module()
    given = _words(begin(module, "launch", I32).args[0])
    next_word = Words(given.pointer).reader(given[_TABLE])
    context, current = next_word(), local_array(1, int64)
    status = Var(_driver("cuCtxGetCurrent", _address(current)))
    switches = (status == 0) & (current[0] != context)
    with when(switches):
        status.set(_driver("cuCtxPushCurrent_v2", context))
    has_switched = switches & (status == 0)

    config, pointers, cells = (
        local_array(_CONFIG_WORDS, int64),
        *(local_array(_MOST_PARAMETERS, int64) for _ in range(2)),
    )
    for launched in loop(next_word()):
        function, template = next_word(), _words(given.at(next_word()).pointer)
        for word in range(_CONFIG_WORDS):
            config[word] = given[_STREAM] if word == _STREAM_WORD else template[word]
        for place in loop(next_word()):
            slot, number = next_word(), next_word()
            with when(slot != _NO_SLOT):
                cells[place] = given[_SLOTS + slot] + number
            pointers[place] = where(slot == _NO_SLOT, _address(given.at(number)), _address(cells.at(place)))
        with when(status == 0):
            status.set(_driver("cuLaunchKernelEx", _address(config), function, _address(pointers), Value(I64(0))))
            with when(status != 0):
                status.set(status + (launched * _STATUSES).cast(I32))

    with when(has_switched):
        _driver("cuCtxPopCurrent_v2", _address(current))
    Emitter.builder.ret(status.ir)
    return str(module)


def _driver(name: str, *arguments: Value) -> Value:
    return intrinsic(name, I32, *arguments)


def _words(pointer: Any) -> Array:
    return Array(pointer, int64, (None,), (1,))


def _address(words: Array) -> Value:
    return Value(Emitter.builder.ptrtoint(words.pointer, I64))
