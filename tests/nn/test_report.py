"""Users can see what `convert` did, hold it back, and undo it."""

import pickle

import pytest
import torch
from nn.support import NETWORK_CALLS, WIDTH, Residual, block_with, compare, network, original_and_converted
from torch import nn

import eaves.nn


def fusions(model):
    return {row.name: "+".join(row.fused) for row in eaves.nn.summary(model) if row.fused}


def reasons(model):
    return {row.name: row.reason for row in eaves.nn.summary(model) if row.reason}


def test_the_report_gives_each_decision_and_ends_with_totals(capsys):
    class Shifted(nn.BatchNorm2d):
        pass

    model = nn.Sequential(Residual(project=True), nn.BatchNorm2d(WIDTH), nn.Tanh(), Shifted(WIDTH), nn.Softmax(1))
    eaves.nn.convert(model)
    assert not capsys.readouterr().out
    eaves.nn.convert(model, report=True)
    assert capsys.readouterr().out.splitlines() == [
        "module          converted  fused       reason",
        "0.bn            yes        relu",
        "0.bn2           yes                    it is added to the result of a later layer",
        "0.downsample.1  yes        add + relu",
        "1               yes                    2 follows it, and this Tanh cannot be fused",
        "3               no                     Shifted is a subclass, which may behave differently",
        "4               yes",
        "total: 5 of 6 layers converted, 2 fused",
    ]


def test_summary_tells_what_the_next_call_does():
    original, converted = original_and_converted(network())
    assert not any(row.converted or row.fused or not row.reason for row in eaves.nn.summary(original))
    assert list(fusions(converted).values()) == list(filter(None, NETWORK_CALLS))
    with converted[1].relu.register_forward_hook(lambda *_: None):
        assert (fusions(converted)["1.bn2"], reasons(converted)["1.bn"]) == ("add", "1.relu has a hook")
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not fusions(converted)
    converted[0][2] = nn.GELU()
    converted[1].forward = lambda x: x
    assert list(fusions(converted).items()) == [("0.1", "gelu"), ("2.bn", "relu"), ("2.downsample.1", "add+relu")]
    assert reasons(converted)["1.bn"] == "the forward of this Residual has been replaced"


def test_summary_follows_the_training_mode():
    model = eaves.nn.convert(nn.Sequential(nn.BatchNorm2d(WIDTH), nn.Dropout(), nn.ReLU()))
    assert reasons(model) == {"0": "1 follows it, and this Dropout cannot be fused"}
    assert fusions(model.eval()) == {"0": "relu"}


def test_summary_and_convert_run_none_of_the_users_code():
    def forward(self, x):
        self.calls.append(self.noisy)
        return self.bn(x).relu()

    block = block_with(forward, calls=[])
    type(block).noisy = property(lambda self: self.calls.append("property"))
    assert fusions(eaves.nn.convert(block)) == {"bn": "relu"}
    assert block.calls == []


@pytest.mark.parametrize(
    ("skip", "calls"),
    [
        (["[12]"], ["silu"]),
        (Residual, ["silu"]),
        ("*.bn2", ["silu", "relu", "relu", ""]),
        ([nn.ReLU, "0.*"], ["", "add", "", "", "add"]),
    ],
    ids=str,
)
def test_skipped_modules_are_left_alone(skip, calls):
    original, converted = original_and_converted(network(), skip=skip)
    assert compare(original, converted) == calls
    left = [row for row in eaves.nn.summary(converted) if not row.converted]
    assert {row.reason for row in left} == {"it was skipped"}
    assert {type(converted.get_submodule(row.name)) for row in left} == {nn.BatchNorm2d}
    assert compare(original, eaves.nn.convert(converted)) == NETWORK_CALLS


def test_a_model_without_our_layers_gets_a_warning():
    with pytest.warns(UserWarning, match="found nothing"):
        eaves.nn.convert(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))


def test_revert_gives_the_model_its_own_classes_back():
    original, converted = original_and_converted(network(), skip=nn.SiLU)
    reverted = eaves.nn.revert(pickle.loads(pickle.dumps(converted)))
    for ours, theirs in zip(reverted.modules(), original.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())
    assert b"eaves" not in pickle.dumps(reverted)
    assert compare(original, reverted) == []
    assert eaves.nn.revert(converted) is converted


def test_revert_keeps_synchronization_and_what_the_user_built():
    group = object()
    model = nn.Sequential(nn.BatchNorm1d(3), eaves.nn.Softmax(1), eaves.nn.SyncBatchNorm(3))
    eaves.nn.revert(eaves.nn.convert(model, sync=True, group=group))
    assert list(map(type, model)) == [nn.SyncBatchNorm, eaves.nn.Softmax, eaves.nn.SyncBatchNorm]
    assert model[0].process_group is group
    assert model.eval()(torch.ones(2, 3)).shape == (2, 3)
