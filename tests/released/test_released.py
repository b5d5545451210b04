"""What release 0.1.0 stored still opens and gives its results, and its interface still stands."""

import copy
import functools
import io
import json
from pathlib import Path

import pytest
import released_interface
import torch
from released_models import MODELS, Tagged

import dilconv
from dilconv._runtime import planning

FOLDER = Path(__file__).parent / "format1"
RESULTS = torch.load(FOLDER / "results.pt")
OP_CALLS = torch.load(FOLDER / "op_calls.pt")

needs_the_writers_torch = pytest.mark.skipif(
    torch.__version__ < (FOLDER / "torch_version.txt").read_text().strip(),
    reason="torch does not promise to read the programs of its later releases",
)


def stored(suffix):
    names = sorted(path.name.removesuffix(suffix) for path in FOLDER.glob(f"*{suffix}"))
    assert names
    return names


def unpickle(name):
    return torch.load(FOLDER / f"{name}.pickle.pt", weights_only=False)


def assert_recorded(model, name, dtype=torch.float32):
    recorded = RESULTS[name]
    input = recorded["input"].to(dtype, copy=True).requires_grad_()
    with planning.recording() as choices:
        output = model(input)
    assert choices, "no kernel of ours ran"
    (grad,) = torch.autograd.grad(output.square().sum(), input)
    for actual, expected in ((output, recorded["output"]), (grad, recorded["input_grad"])):
        assert (actual.shape, actual.dtype) == (expected.shape, dtype)
        assert (actual - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("name", RESULTS)
def test_state_dicts(name):
    model = MODELS[name][0]()
    model.load_state_dict(RESULTS[name]["state"])
    assert_recorded(model, name)


@pytest.mark.parametrize("name", stored(".pickle.pt"))
def test_pickles(name):
    model = unpickle(name)
    assert_recorded(model, name)
    torch.testing.assert_close(model.state_dict(), RESULTS[name]["state"], rtol=0, atol=0)
    assert_recorded(copy.deepcopy(model).double(), name, torch.float64)
    torch.save(model, again := io.BytesIO())
    assert_recorded(torch.load(io.BytesIO(again.getvalue()), weights_only=False), name)


def test_a_pickled_subclass_is_still_itself_and_reverts():
    model = unpickle("subclasses")
    assert isinstance(model[0], dilconv.nn.Conv2d)
    assert model[0].tag() == "tagged"
    assert [type(layer) for layer in dilconv.revert(model)] == [Tagged, torch.nn.Conv2d]


def test_a_partly_fused_pickle_takes_other_arguments():
    model, recorded = unpickle("partly_fused"), RESULTS["partly_fused"]
    torch.testing.assert_close(model(recorded["input"], gain=2.0), 2 * recorded["output"])
    assert model.stem.in_channels == 2


def test_pickled_objects():
    descriptor, report, functions = torch.load(FOLDER / "objects.pt", weights_only=False)
    assert descriptor == dilconv.ConvolutionDescriptor(strides=2, dilations=(1, 3), padding="same")
    assert descriptor.output_size((9, 8), (3, 3)) == (5, 4)
    assert isinstance(report, dilconv.Report)
    assert report[0].algorithm in str(report)
    assert functions == [
        dilconv.convert,
        dilconv.fuse,
        dilconv.functional.conv2d,
        dilconv.tf.conv2d,
    ]


@needs_the_writers_torch
@pytest.mark.parametrize("name", stored(".trace.pt"))
def test_traces(name):
    assert_recorded(torch.jit.load(FOLDER / f"{name}.trace.pt"), name)


@needs_the_writers_torch
@pytest.mark.parametrize("name", stored(".pt2"))
def test_exported_programs(name):
    model, recorded = torch.export.load(FOLDER / f"{name}.pt2").module(), RESULTS[name]
    assert_recorded(model, name)
    torch.testing.assert_close(model(recorded["input"][[1, 0, 1]]), recorded["output"][[1, 0, 1]])


@pytest.mark.parametrize("name", OP_CALLS)
def test_op_calls(name):
    """Stored graphs of a backward pass call ops that no forward pass does."""
    op = getattr(torch.ops.dilconv, name.removeprefix("dilconv::"))
    for args, keywords, expected in OP_CALLS[name]:
        actual = op(*args, **keywords)
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4, check_stride=True)


def test_signatures_gain_only_optional_parameters():
    current = released_interface.signatures()
    for path, before in json.loads((FOLDER / "signatures.json").read_text()).items():
        functools.reduce(getattr, path.split(".")[1:], dilconv)
        if before is None:
            continue
        positional = [p for p in before if p[1] != "KEYWORD_ONLY"]
        assert current[path][: len(positional)] == positional, path
        defaults = {name: default for name, _, default in current[path]}
        assert defaults.items() >= {name: default for name, _, default in before}.items(), path
        known = {name for name, *_ in before}
        for name, kind, default in current[path]:
            assert name in known or default is not None or kind.startswith("VAR_"), path


def test_schemas_gain_only_trailing_defaults():
    for line in (FOLDER / "schemas.txt").read_text().splitlines():
        before = torch._C.parse_schema(line)
        now = getattr(torch.ops.dilconv, before.name.removeprefix("dilconv::")).default._schema
        arguments, _, results = line.partition(") -> ")
        assert str(now).startswith((f"{arguments},", f"{arguments})"))
        assert str(now).endswith(f") -> {results}")
        assert all(added.has_default_value() for added in now.arguments[len(before.arguments) :])
