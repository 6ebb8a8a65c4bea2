"""Layer norm's CPU kernels. ../gpu/forward.cl and backward.cl give the formulas, and tiles.py the order of the work."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from eaves.ops.common.activations import Activation
from eaves.ops.common.cpu.moments import Moments, wide
from eaves.ops.layer_norm.cpu.tiles import Cell, Kept, Tile, Tiling, tiles
from eaves.runtime.cpu import simd
from eaves.runtime.cpu.simd import Array, Span, Value, Var, fma, interleaved, lanes, loop, real, spans, splat, sqrt
from eaves.runtime.cpu.simd.elements import decode, encode
from eaves.runtime.dtypes import DType


@dataclass(frozen=True)
class Formula:
    """The options that are compiled into a kernel."""

    centres: bool
    activation: Activation
    sum_type: DType


@dataclass(frozen=True, eq=False)
class _Norm:
    """The arguments of both kernels, other than the tensors."""

    formula: Formula
    weight: Array | None
    bias: Array | None
    mean: Array | None
    var: Array | None
    eps: Value
    slope: Value

    def weighted(self, tile: Tile, cell: Cell, values: Value) -> Value:
        return values if self.weight is None else values * tile.load_per_channel(self.weight, cell)

    def affine(self, tile: Tile, cell: Cell, normal: Value) -> Value:
        """Backward must get the very bits that forward did, or an activation's step would fall elsewhere."""
        if self.bias is None:
            return self.weighted(tile, cell, normal)
        weight = 1.0 if self.weight is None else tile.load_per_channel(self.weight, cell)
        return fma(normal, weight, tile.load_per_channel(self.bias, cell))

    @staticmethod
    def among(formula: Formula, arguments: dict[str, Any]) -> tuple["_Norm", dict[str, Array]]:
        """The norm's own arguments, and the rest: the tensors."""
        own = {field.name: arguments.pop(field.name) for field in fields(_Norm)[1:]}
        return _Norm(formula, **own), arguments


def forward(tasks: Iterable[Value], steps: Value, *, formula: Formula, tiling: Tiling, **arguments: Any) -> None:
    """A task is `steps` tiles."""
    (norm, tensors), kept = _Norm.among(formula, arguments), Kept(tiling, 1)
    with interleaved(tiling.registers):
        for task in tasks:
            for tile in tiles(tiling, tensors, task, steps):
                _normalize(norm, tile, kept)


def _normalize(norm: _Norm, tile: Tile, kept: Kept) -> None:
    formula, width = norm.formula, real(tile.width)

    def sum_of(read: Callable[[str], Value]) -> Value:
        if "skip" not in tile.tensors:
            return read("x")
        s = read("x") + read("skip")
        return decode(encode(s, formula.sum_type), formula.sum_type, s.element)

    def first_read(cell: Cell) -> Value:
        s = sum_of(cell.__getitem__)
        tile.store("s", cell, s)
        kept.put(cell, [s])
        return s

    def read_again(cell: Cell) -> Value:
        return kept.get(cell, lambda cell: [sum_of(cell.__getitem__)])[0]

    def powers(gap: Value) -> list[Value]:
        return [gap, gap * gap]

    if formula.centres:
        first = sum_of(tile.first_values)
        (excess,) = tile.sums(1, lambda cell: [first_read(cell) - first])
        pivot = first + excess / width
        gaps, squares = tile.sums(2, lambda cell: powers(read_again(cell) - pivot))
    else:
        pivot = gaps = real(0)
        (squares,) = tile.sums(1, lambda cell: powers(first_read(cell))[1:])
    mean, var = Moments(gaps, squares, pivot, width).mean_and_variance(width)
    for array, statistic in ((norm.mean, mean), (norm.var, var)):
        if array is not None:
            tile.store_per_row(array, statistic)

    scale = 1 / sqrt(var + norm.eps)
    for cell in tile.cells(0, tile.width):
        tile.prefetch(cell, ("x", "skip"))
        z = norm.affine(tile, cell, (read_again(cell) - mean if formula.centres else read_again(cell)) * scale)
        tile.store("out", cell, formula.activation.cpu.forward(simd, z, norm.slope))


def backward(
    tasks: Iterable[Value],
    steps: Value,
    weight_terms: Array | None,
    bias_terms: Array | None,
    *,
    formula: Formula,
    tiling: Tiling,
    **arguments: Any,
) -> None:
    """A task is `steps` tiles. It adds up their terms of dweight and dbias in its own row of those two arrays."""
    (norm, tensors), kept = _Norm.among(formula, arguments), Kept(tiling, 2)
    with interleaved(tiling.registers):
        for task in tasks:
            own_terms = [terms and terms.at(task) for terms in (weight_terms, bias_terms)]
            for terms in filter(None, own_terms):
                for span in spans(terms.shape[0]):
                    terms[span] = 0.0
            for tile in tiles(tiling, tensors, task, steps):
                _differentiate(norm, tile, kept, *own_terms)


def _differentiate(norm: _Norm, tile: Tile, kept: Kept, weight_terms: Array | None, bias_terms: Array | None) -> None:
    assert norm.var is not None
    mean = None if norm.mean is None else tile.load_per_row(norm.mean)
    scale = 1 / sqrt(tile.load_per_row(norm.var) + norm.eps)

    def normal_and_dz(cell: Cell) -> tuple[Value, Value]:
        normal = (cell["s"] if mean is None else cell["s"] - mean) * scale
        z = norm.affine(tile, cell, normal)
        return normal, norm.formula.activation.cpu.backward(simd, cell["dy"], z, norm.slope)

    def first_read(cell: Cell) -> Sequence[Value]:
        normal, dz = normal_and_dz(cell)
        for terms, term in ((weight_terms, dz * normal), (bias_terms, dz)):
            if terms is not None:
                tile.add_per_channel(terms, cell, term)
        dnormal = norm.weighted(tile, cell, dz)
        kept.put(cell, [normal, dnormal])
        return dnormal * normal, dnormal

    def make_again(cell: Cell) -> Sequence[Value]:
        normal, dz = normal_and_dz(cell)
        return normal, norm.weighted(tile, cell, dz)

    projection, offset = (total / real(tile.width) for total in tile.sums(2, first_read))
    if "dx" not in tile.tensors and "cast_dx" not in tile.tensors:
        return
    for cell in tile.cells(0, tile.width):
        tile.prefetch(cell, ("s", "dy", "dsum"))
        normal, dnormal = kept.get(cell, make_again)
        dx = scale * (dnormal - (normal * projection if mean is None else fma(normal, projection, offset)))
        dx = dx + cell["dsum"] if "dsum" in tile.tensors else dx
        tile.store("dx", cell, dx)
        tile.store("cast_dx", cell, dx)


def sum_terms(tasks: Iterable[Value], terms: Array, total: Array) -> None:
    """Add up the first axis of `terms` in float64. A task is one vector of the result."""
    sources, width = terms.shape
    for task in tasks:
        span, sums = Span.within(task * lanes(), width), Var(wide(splat(0.0)))
        for source in loop(sources):
            sums += terms[source, span]
        total[span] = real(sums)
