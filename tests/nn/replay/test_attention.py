"""A trace has masks that `transformers` would have left out. Replay drops those, and no others."""

import copy

import census_layer_norms as census
import pytest
import torch
from replaying import Net, compare, linear, status, train, with_graphs
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from eaves.nn.replay import interpreter


@pytest.fixture
def attentions(monkeypatch):
    """Whether each attention of the latest program has a mask, is causal, and shares heads."""
    found, run = [], interpreter.run

    def noting(program, inputs):
        graphs = [each.graph for each in program.graph.modules() if hasattr(each, "graph")]
        calls = [node.kwargs for each in graphs for node in each.nodes if node.target is F.scaled_dot_product_attention]
        found[:] = [(each["attn_mask"] is not None, each.get("is_causal"), each.get("enable_gqa")) for each in calls]
        return run(program, inputs)

    monkeypatch.setattr(interpreter, "run", noting)
    return found


def overwritten(places, x):
    mask = places[:, None] >= places
    mask[-1, 0].zero_()
    return mask


MASKS = {
    "everything": (lambda places, x: places[:, None] >= 0, (False, None, None)),
    "causal": (lambda places, x: places[:, None] >= places, (False, True, None)),
    "equal": (lambda places, x: (places[:, None] >= 0) == (places >= 0), (False, None, None)),
    "window": (lambda places, x: (places[:, None] >= places) & (places[:, None] - places < 2), (True, None, None)),
    "of the input": (lambda places, x: (places[:, None] >= places) | (x[:, 0] > 1), (True, None, None)),
    "overwritten": (overwritten, (True, None, None)),
}


@pytest.mark.parametrize(("name", "checkpointed"), [*[(name, False) for name in MASKS], ("causal", True)])
def test_only_a_constant_mask_that_says_nothing_new_is_dropped(device, attentions, name, checkpointed):
    make_mask, expected = MASKS[name]

    def attend(x, mask):
        return F.scaled_dot_product_attention(x, x, x, attn_mask=mask)

    def forward(self, x):
        mask, y = make_mask(torch.arange(len(x), device=x.device), x), self.first(x)[None, None]
        return checkpoint(attend, y, mask, use_reentrant=False) if checkpointed else attend(y, mask)

    assert status(compare(Net(forward, first=linear()), train, device)).replayed
    assert attentions == [expected]


def test_a_decoder_shares_its_heads_as_it_does_without_a_trace(device, attentions):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=50, use_cache=False)
    original, tokens = transformers.LlamaForCausalLM(config).to(device), torch.randint(50, (2, 8), device=device)
    replayed, arguments = with_graphs(copy.deepcopy(original)), {"input_ids": tokens, "labels": tokens}
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        found = [census.step(replayed, arguments) for _ in range(4)]
        census.assert_same(found[-1], census.step(original, arguments), 0.05)
    assert attentions == [(False, True, True)]
