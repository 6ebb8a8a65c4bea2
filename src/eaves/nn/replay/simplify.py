"""Dynamo spells out what the evaluator would meet as one call. These edits of a graph give its fusions back."""

from typing import Any

import torch
from torch import fx
from torch.nn import functional

from eaves.nn.inputs import HALVES
from eaves.nn.replay import internals, written_steps
from eaves.nn.replay.autocast import cast_early
from eaves.nn.replay.needless_steps import drop_needless_steps
from eaves.nn.replay.nodes import example_of
from eaves.nn.replay.patches import embed_by_product
from eaves.nn.replay.residual_streams import make_streams_contiguous
from eaves.ops.loss.op import cross_entropy


def simplify(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if not node.users and (internals.logs_usage(node.target) or node.target is torch.empty):
            graph.erase_node(node)
    _count_batches_at_once(graph)
    for node in graph.find_nodes(op="call_function", target=functional.cross_entropy):
        _read_logits_as_they_are(node)
    drop_needless_steps(graph)
    written_steps.gather(graph)
    embed_by_product(graph)
    cast_early(graph)
    make_streams_contiguous(graph)


def _count_batches_at_once(graph: fx.Graph) -> None:
    """Each batch norm adds 1 to its counter. That takes a launch, and would part the norm from the step before it."""
    inputs = graph.find_nodes(op="placeholder")
    counters = [each for each in inputs if len(each.users) == 1 and _is_count(next(iter(each.users)))]
    for counter in counters:
        graph.erase_node(next(iter(counter.users)))
    if counters:
        with graph.inserting_after(inputs[-1]):
            graph.call_function(internals.increment_all, (counters,))


def _is_count(node: Any) -> bool:
    if node.op != "call_method" or node.target != "add_" or node.args[1:] != (1,) or node.kwargs or node.users:
        return False
    example = example_of(node)
    return example.dtype == torch.int64 and example.ndim == 0


def _read_logits_as_they_are(loss: Any) -> None:
    """A language model's loss is `cross_entropy(logits.float().view(-1, classes), labels)`. Eaves needs no copy."""
    if len(loss.args) != 2 or not loss.kwargs.keys() <= {"ignore_index", "reduction"}:
        return
    rows, labels = loss.args
    if not _is_only_for_next(rows, "view") or not _is_only_for_next(widened := rows.args[0], "float"):
        return
    logits = widened.args[0]
    given, flat, targets = map(example_of, (logits, rows, labels))
    is_usual = given.dtype in (*HALVES, torch.float32) and flat.ndim == 2 and targets.dtype == torch.int64
    # Logits that are changed in place must keep their copy.
    if is_usual and flat.dtype == torch.float32 and not any(map(internals.version_of, (given, flat))):
        rows.target, loss.target = "reshape", cross_entropy
        widened.replace_all_uses_with(logits)
        loss.graph.erase_node(widened)


def _is_only_for_next(node: fx.Node, method: str) -> bool:
    return node.op == "call_method" and node.target == method and len(node.users) == 1 and not node.kwargs
