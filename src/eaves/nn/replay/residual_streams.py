"""Makes a transformer's residual stream contiguous, where the model has left it transposed.

A model that starts with a convolution, as Whisper and SigLIP do, transposes its result, and each residual sum inherits
that layout. Every norm and every add then transposes again. One copy at the start spares them that.
"""

from torch import fx
from torch.nn import functional

from eaves.nn.replay.nodes import arguments, example_of, has_one_mode, is_steady


def make_streams_contiguous(graph: fx.Graph) -> None:
    """The examples keep their old strides, so this must be the last edit."""
    done: set[fx.Node] = set()
    for start in list(graph.nodes):
        if start not in done and (stream := _transposed_stream(start)):
            done.update(stream)
            users = sorted(start.users)
            with graph.inserting_before(users[0]):
                copy = graph.call_method("contiguous", (start,))
            for user in users:
                user.replace_input_with(start, copy)


def _transposed_stream(start: fx.Node) -> list[fx.Node]:
    """A transposed tensor, and the sums and dropouts that inherit its layout.

    The list is empty unless all else that reads them is layer norms. Those give a contiguous result for any input, so
    the layout of the stream cannot show.
    """
    stream, norms = [start], 0
    for node in stream:
        if not (is_steady(node) and example_of(node).ndim > 1 and example_of(node).stride(-1) > 1):
            return []
        for user in node.users:
            if user.target is functional.layer_norm and user.args[:1] == (node,):
                norms += 1
            elif not (arguments(user, "add") or arguments(user, "dropout", "p", "training")):
                return []
            elif user not in stream:
                stream.append(user)
    return stream if norms > 1 and has_one_mode(min(start.users), max(start.users)) else []
