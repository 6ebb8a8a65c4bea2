"""What `summary` says of replay."""

from collections.abc import Iterator

from torch import nn

from eaves.nn.replay import internals
from eaves.nn.replay.replayer import Replayer, Status


def statuses(model: nn.Module) -> dict[nn.Module, Status]:
    """How each module of `model` ran in the latest call. Those that nothing would replay are left out."""
    found: dict[nn.Module, Status] = {}
    for _, replayer in _in_use(model):
        found |= dict.fromkeys(replayer.module.modules(), replayer.status)
    return found


def notes(model: nn.Module) -> list[str]:
    """A line for the modules that are replayed as wholes, and one for each reason why others are not."""
    names: dict[Status, list[str]] = {}
    for name, replayer in _in_use(model):
        names.setdefault(replayer.status, []).append(name or "the model")
    verdicts = {True: "replayed", False: "not replayed as a whole", None: "not captured yet"}
    return [
        f"{verdicts[status.replayed]}: {', '.join(each)}" + (f", because {status.reason}" if status.reason else "")
        for status, each in names.items()
    ]


def _in_use(module: nn.Module, name: str = "", is_divided: bool = False) -> Iterator[tuple[str, Replayer]]:
    """The replayers that the latest call went through, each before those of its blocks."""
    replayer = vars(module).get(internals.CALL)
    if isinstance(replayer, Replayer) and replayer.module is module:
        is_block_in_use = is_divided and replayer.status.replayed is not None
        if replayer.root is replayer or is_block_in_use:
            yield name, replayer
            if replayer.status.replayed:
                return
            is_divided = replayer.is_divided
    for child_name, child in module.named_children():
        yield from _in_use(child, f"{name}.{child_name}" if name else child_name, is_divided)
