"""What each released format stored still opens and gives its results, and its interface stands."""

import copy
import functools
import io
import json
import re
from pathlib import Path

import pytest
import released_interface
import torch
from released_models import MODELS, Network, Tagged

import dilconv
from dilconv._runtime import planning

FORMATS = sorted(Path(__file__).parent.glob("format*"))
each_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)


@functools.cache
def results(folder):
    return torch.load(folder / "results.pt")


def each_file(suffix):
    paths = [path for folder in FORMATS for path in sorted(folder.glob(f"*{suffix}"))]
    cases = [(path.parent, path.name.removesuffix(suffix)) for path in paths]
    return each_case([(folder, name) for folder, name in cases if name in MODELS])


def each_case(cases):
    assert cases
    return pytest.mark.parametrize(
        ("folder", "name"), cases, ids=[f"{f.name}-{n}" for f, n in cases]
    )


def require_the_writers_torch(folder):
    if torch.__version__ < (folder / "torch_version.txt").read_text().strip():
        pytest.skip("torch does not promise to read the programs of its later releases")


def unpickle(folder, name):
    return torch.load(folder / f"{name}.pickle.pt", weights_only=False)


def assert_recorded(model, recorded, dtype=torch.float32):
    input = recorded["input"].to(dtype, copy=True).requires_grad_()
    with planning.recording() as choices:
        output = model(input)
    assert choices, "no kernel of ours ran"
    (grad,) = torch.autograd.grad(output.square().sum(), input)
    for actual, expected in ((output, recorded["output"]), (grad, recorded["input_grad"])):
        assert (actual.shape, actual.dtype) == (expected.shape, dtype)
        assert (actual - expected).norm() <= 1e-5 * expected.norm()


@each_case([(folder, name) for folder in FORMATS for name in results(folder)])
def test_state_dicts(folder, name):
    model, recorded = MODELS[name][0](), results(folder)[name]
    keys = list(model.state_dict())
    model.load_state_dict(recorded["state"])
    assert_recorded(model, recorded)
    assert list(model.state_dict()) == keys


@each_format
def test_folded_weights_load_inside_another_model_and_a_missing_one_is_reported(folder):
    recorded = results(folder)["fused"]
    model = torch.nn.Sequential(MODELS["fused"][0]())
    state = {f"0.{key}": value for key, value in recorded["state"].items()}
    model.load_state_dict(state)
    with torch.no_grad():
        torch.testing.assert_close(model(recorded["input"]), recorded["output"])
    with pytest.raises(RuntimeError, match=r"Missing.*block\.first\.weight"):
        model.load_state_dict({k: v for k, v in state.items() if "block_first_fused" not in k})


def test_folded_weights_load_where_the_code_does_not_trace():
    class Checked(Network):
        def forward(self, x):
            return super().forward(x) if x.isfinite().all() else x

    model, recorded = dilconv.fuse(Checked()), results(FORMATS[-1])["fused"]
    model.load_state_dict(recorded["state"])
    assert_recorded(model, recorded)


@each_file(".pickle.pt")
def test_pickles(folder, name):
    model, recorded = unpickle(folder, name), results(folder)[name]
    assert_recorded(model, recorded)
    assert_recorded(copy.deepcopy(model).double(), recorded, torch.float64)
    torch.save(model, again := io.BytesIO())
    assert not re.search(rb"dilconv\._(rewrite|fuse|tracing)", again.getvalue())
    model = torch.load(io.BytesIO(again.getvalue()), weights_only=False)
    assert_recorded(model, recorded)
    for tensor in model.parameters():
        tensor.data.normal_()
    model.load_state_dict(recorded["state"])
    assert_recorded(model, recorded)


@each_format
def test_a_pickled_subclass_is_still_itself_and_reverts(folder):
    model = unpickle(folder, "subclasses")
    assert isinstance(model[0], dilconv.nn.Conv2d)
    assert model[0].tag() == "tagged"
    assert [type(layer) for layer in dilconv.revert(model)] == [Tagged, torch.nn.Conv2d]


@each_format
def test_a_partly_fused_pickle_takes_other_arguments(folder):
    model, recorded = unpickle(folder, "partly_fused"), results(folder)["partly_fused"]
    torch.testing.assert_close(model(recorded["input"], gain=2.0), 2 * recorded["output"])
    assert model.stem.in_channels == 2


@each_format
def test_pickled_objects(folder):
    descriptor, report, functions = torch.load(folder / "objects.pt", weights_only=False)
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


@each_file(".trace.pt")
def test_traces(folder, name):
    require_the_writers_torch(folder)
    assert_recorded(torch.jit.load(folder / f"{name}.trace.pt"), results(folder)[name])


@each_file(".pt2")
def test_exported_programs(folder, name):
    require_the_writers_torch(folder)
    model, recorded = torch.export.load(folder / f"{name}.pt2").module(), results(folder)[name]
    assert_recorded(model, recorded)
    torch.testing.assert_close(model(recorded["input"][[1, 0, 1]]), recorded["output"][[1, 0, 1]])


def test_a_fused_program():
    require_the_writers_torch(folder := FORMATS[1])
    program, recorded = (
        torch.export.load(folder / "frozen.program.pt2"),
        torch.load(folder / "frozen.results.pt"),
    )
    for each in (program, dilconv.fuse(program)):
        torch.testing.assert_close(each.module()(recorded["input"]), recorded["output"])


# Only eager calls made these, so no stored graph holds one.
_NEVER_STORED = ("dilconv::conv_forward", "dilconv::conv_backward", "dilconv::window_call")


@each_format
def test_op_calls(folder):
    """Stored graphs of a backward pass call ops that no forward pass does."""
    for name, calls in torch.load(folder / "op_calls.pt").items():
        for args, keywords, expected in () if name in _NEVER_STORED else calls:
            actual = getattr(torch.ops.dilconv, name.removeprefix("dilconv::"))(*args, **keywords)
            torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4, check_stride=True)


@each_format
def test_signatures_gain_only_optional_parameters(folder):
    current = released_interface.signatures()
    for path, before in json.loads((folder / "signatures.json").read_text()).items():
        functools.reduce(getattr, path.split(".")[1:], dilconv)
        if before is None or path == "dilconv.Stream":  # which only `stream` and `load` make
            continue
        positional = [p for p in before if p[1] != "KEYWORD_ONLY"]
        assert current[path][: len(positional)] == positional, path
        defaults = {name: default for name, _, default in current[path]}
        assert defaults.items() >= {name: default for name, _, default in before}.items(), path
        known = {name for name, *_ in before}
        for name, kind, default in current[path]:
            assert name in known or default is not None or kind.startswith("VAR_"), path


@each_format
def test_schemas_gain_only_trailing_defaults(folder):
    for line in (folder / "schemas.txt").read_text().splitlines():
        before = torch._C.parse_schema(line)
        if before.name in _NEVER_STORED:
            continue
        packet = getattr(torch.ops.dilconv, before.name.removeprefix("dilconv::"))
        now = getattr(packet, before.overload_name or "default")._schema
        positional = re.split(r", \*|\) -> ", line)[0]
        assert str(now).startswith((f"{positional},", f"{positional})"))
        assert str(now).endswith(line[len(positional) :])
        known = {argument.name for argument in before.arguments}
        assert all(added.has_default_value() for added in now.arguments if added.name not in known)
