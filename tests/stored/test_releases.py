"""What each release stored still opens, and gives the results that it gave then. store.py writes the files."""

import pickle
import pickletools
import pkgutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import eaves

torch = pytest.importorskip("torch")

# Each thing is a pickle within the pickle, so that one which no longer opens fails only its own test.
RELEASES = {path.stem: pickle.loads(path.read_bytes()) for path in sorted(Path(__file__).parent.glob("*.pickle"))}
assert RELEASES


def every(kind):
    cases = [(release, name, case) for release, kinds in RELEASES.items() for name, case in kinds.get(kind, {}).items()]
    params = [pytest.param(name, case, id=f"{release} {name}") for release, name, case in cases]
    return pytest.mark.parametrize(("name", "case"), params)


def assert_same(found, stored):
    if stored is None:
        assert found is None
    else:
        assert type(found) is type(stored)
        np.testing.assert_allclose(np.asarray(found), np.asarray(stored), rtol=1e-11, atol=1e-12, strict=True)


@every("modules")
def test_module(name, case):
    model = pickle.loads(case["pickle"])
    assert list(model.state_dict()) == list(case["state_dict"])
    model.load_state_dict(case["state_dict"])
    inputs = case["x"], *case.get("others", ())
    with torch.profiler.profile() as profile, eaves.explain() as launches:
        y = model(*inputs)
    assert_same(y.detach(), case["training"])
    assert_same(model.eval()(*inputs).detach(), case["inference"])
    assert launches
    if case["is_fused"]:
        unfused = {"aten::batch_norm", "aten::group_norm", "aten::relu", "aten::relu_", "aten::silu"}
        assert not unfused & {event.name for event in profile.events()}


@every("saved_states")
def test_saved(name, case):
    saved = pickle.loads(case["pickle"])
    assert_same(saved.mean, case["mean"])
    assert_same(saved.var, case["var"])
    gradients = getattr(eaves, f"{case.get('norm', 'batch_norm')}_backward")(case["dy"], case["x"], saved)
    for field, stored in case["gradients"].items():
        assert_same(getattr(gradients, field), stored)


@every("saved_losses")
def test_saved_loss(name, case):
    backward = getattr(eaves, f"{name}_backward")
    assert_same(backward(case["dy"], case["x"], pickle.loads(case["pickle"])), case["dx"])


@every("streams")
def test_stream_goes_on(name, case):
    stream = pickle.loads(case["pickle"])
    assert_same(stream.push(case["chunk"]), case["pushed"])
    assert_same(stream.flush(), case["flushed"])


@every("results")
def test_gradients(name, case):
    gradients = pickle.loads(case["pickle"])
    assert gradients._fields == tuple(case["fields"])
    for field, stored in case["fields"].items():
        assert_same(getattr(gradients, field), stored)


@every("references")
def test_reference_to_a_public_name(name, case):
    assert pickle.loads(case) is pkgutil.resolve_name(name)


def modules_named_in(data):
    strings = [argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str)]
    return {each for each in strings if each.split(".")[0] == "eaves"}


@pytest.mark.parametrize("kind", ["saved_states", "saved_losses", "results"])
def test_a_new_pickle_names_only_the_module_of_migrations(kind):
    for name, case in (item for kinds in RELEASES.values() for item in kinds.get(kind, {}).items()):
        data = pickle.dumps(pickle.loads(case["pickle"]))
        assert modules_named_in(data) == {"eaves.stored"}
        check = {"saved_states": test_saved, "saved_losses": test_saved_loss, "results": test_gradients}[kind]
        check(name, case | {"pickle": data})


def test_a_new_pickle_names_a_function_or_a_stream_as_users_do():
    stream = eaves.RowConvStream(np.ones((3, 2)), lookback=1, activation="silu")
    assert modules_named_in(pickle.dumps([stream, *(getattr(eaves, name) for name in eaves.__all__)])) == {"eaves"}


def test_a_saved_of_a_later_version_is_refused():
    load, (state,) = eaves.group_norm(np.ones((2, 4)), 2, return_saved=True)[1].__reduce__()
    with pytest.raises(ValueError, match="needs a later release"):
        load(state | {"version": state["version"] + 1})


def test_an_old_pickle_opens_before_eaves_is_imported_and_without_pytorch():
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).mean.shape, 'torch' in sys.modules)"
    data = RELEASES["0.1.0"]["saved_states"]["relu"]["pickle"]
    assert subprocess.check_output([sys.executable, "-c", script], input=data).split() == [b"(4,)", b"False"]
