"""The benchmark's workloads on cards that the tests never see: each launch fits its card, and compiles without spills.

The tests marked `cards` compile, and so run only on request: `pytest -m cards`.
"""

import io
import struct
from typing import NamedTuple

import pytest
from cards import CARDS, SWEPT_WORKLOADS, WORKLOADS, launches_on
from elftools.elf.elffile import ELFFile

from eaves.runtime.cache import cached
from eaves.runtime.gpu import nvrtc
from eaves.runtime.gpu.source import Variant
from eaves.runtime.plan import Grid
from eaves.runtime.view import ceil_div

OPS = sorted({workload["op"] for workload in WORKLOADS})

# The attributes of a kernel in a cubin's `.nv.info` section.
EIATTR_FRAME_SIZE, EIATTR_REGCOUNT = 0x11, 0x2F
EIFMT_SVAL = 4


class Resources(NamedTuple):
    registers: int = 8
    static_shared_bytes: int = 0
    stack_bytes: int = 0
    """Spilled registers lie on the stack, and so do arrays that could not be kept in registers."""


def resources_of(cubin, card):
    elf = ELFFile(io.BytesIO(cubin))
    records, attributes = elf.get_section_by_name(".nv.info").data(), {}
    while records:
        form, attribute, size = struct.unpack_from("<BBH", records)
        if attribute in (EIATTR_FRAME_SIZE, EIATTR_REGCOUNT):
            _symbol, value = struct.unpack_from("<II", records, 4)
            attributes[attribute] = max(value, attributes.get(attribute, 0))
        records = records[4 + size * (form == EIFMT_SVAL) :]
    shared = sum(section["sh_size"] for section in elf.iter_sections() if section.name.startswith(".nv.shared.eaves"))
    # From Hopper on, the section includes what the driver reserves.
    shared -= reserved_shared_bytes(card) if shared and card.arch >= 90 else 0
    return Resources(attributes[EIATTR_REGCOUNT], shared, attributes[EIATTR_FRAME_SIZE])


def reserved_shared_bytes(card):
    return card.sm_shared_bytes - card.shared_bytes


def broken_limits(grid, card, used):
    """This follows CUDA's rules of occupancy, and shares no code with the planners."""
    warps, shared = ceil_div(grid.threads, 32), grid.shared_bytes + used.static_shared_bytes
    by_threads = min(card.sm_threads // 32 // warps, card.sm_blocks)
    by_registers = card.sm_registers // 4 // (256 * ceil_div(used.registers, 8)) * 4 // warps
    by_shared = card.sm_shared_bytes // max(256 * ceil_div(shared + reserved_shared_bytes(card), 256), 1)
    resident = min(by_threads, by_registers, by_shared)
    holds = {
        "too many threads": grid.threads <= card.max_threads,
        "too many blocks": grid.blocks < 2**31,
        "a cluster that does not fit": grid.cluster <= card.max_cluster and grid.blocks % grid.cluster == 0,
        "too much shared memory": shared <= card.shared_bytes,
        "min_blocks that no multiprocessor holds": grid.min_blocks <= by_threads,
        "too many registers": by_registers >= 1,
        "cooperative blocks that are not all resident": not grid.cooperative or grid.blocks <= card.units * resident,
        "a spill": used.stack_bytes == 0,
    }
    return [fault for fault, is_kept in holds.items() if not is_kept]


def assert_launches_fit(card, workloads, op, resources):
    faults = {
        f"{workload['name']}: {launch.kernel} has {fault}: {launch.geometry}, {used}"
        for workload in workloads
        if workload["op"] == op
        for launch in launches_on(card, workloads is not WORKLOADS)[workload["name"]]
        for used in [resources(launch)]
        for fault in broken_limits(launch.geometry, card, used)
    }
    if faults:
        pytest.fail("\n".join(sorted(faults)), pytrace=False)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_every_launch_fits_the_card(card, op):
    assert all(launches_on(card, True).values())
    assert_launches_fit(card, WORKLOADS + SWEPT_WORKLOADS, op, lambda launch: Resources())


def test_each_card_gets_plans_of_its_own():
    geometries = {
        tuple(launch.geometry for launches in launches_on(card, True).values() for launch in launches)
        for card in CARDS.values()
    }
    assert len(geometries) == len(CARDS)


@pytest.mark.cards
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_compiled_kernels_fit_the_card_and_do_not_spill(card, op):
    compile_cubin = compiler_for(card)
    assert_launches_fit(
        card, WORKLOADS, op, lambda launch: resources_of(compile_cubin(Variant.of(launch).text(card)), card)
    )


def test_a_spill_and_static_shared_memory_show_in_a_cubin():
    source = """
    extern "C" __global__ void __launch_bounds__(1024, 1) eaves_heavy(volatile float *p) {
        __shared__ volatile float shared[1000];
        float held[80];
        _Pragma("unroll") for (int i = 0; i < 80; i++) held[i] = shared[threadIdx.x + i];
        _Pragma("unroll") for (int i = 0; i < 80; i++) p[i] = held[79 - i];
    }"""
    for card in (CARDS["T4"], CARDS["A100"], CARDS["RTX5090"]):
        used = resources_of(compiler_for(card)(source), card)
        assert (used.registers, used.static_shared_bytes) == (64, 4000)
        assert broken_limits(Grid(1, 1024), card, used) == ["a spill"]


def compiler_for(card):
    version = nvrtc.version()
    if card.arch not in nvrtc.architectures():
        pytest.skip(f"NVRTC {version} does not compile for the {card.name}")
    return lambda text: cached("cards", f"{version} {card.arch} {text}", lambda: nvrtc.compile_cubin(text, card.arch))
