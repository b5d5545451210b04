"""Options, the rules that choose an algorithm, and the cache of their choices."""

import pytest
import torch
from conv_cases import Case

from dilconv import functional, options
from dilconv._runtime import planning as _planning
from dilconv._runtime.library import native

FIELDS = "algorithm", "winograd", "vendor", "autotune", "isa"


def preset(monkeypatch, **values):
    for field in FIELDS:
        monkeypatch.setenv(f"DILCONV_{field.upper()}", values.get(field, ""))
    state = native.Options()
    return tuple(getattr(state, field) for field in FIELDS)


def test_the_environment_presets_options(monkeypatch):
    assert preset(monkeypatch) == (None, True, True, None, native.available_isas()[-1])
    values = dict(zip(FIELDS, ("Direct", "0", " False ", "on", "GENERIC"), strict=True))
    assert preset(monkeypatch, **values) == ("direct", False, False, True, "generic")
    with pytest.raises(ValueError, match="DILCONV_VENDOR must be true or false, got 'maybe'"):
        preset(monkeypatch, vendor="maybe")


def test_overrides_nest_and_undo_only_themselves():
    with pytest.raises(KeyError), options.override(winograd=False, isa="generic"):
        with options.override(winograd=True):
            assert (options.winograd, options.isa) == (True, "generic")
        assert not options.winograd
        options.autotune = True
        raise KeyError
    assert repr(options) == (
        "options(algorithm=None, winograd=True, vendor=False, autotune=True, "
        f"isa={native.available_isas()[-1]!r})"
    )


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"winogard": False}, AttributeError, "no option 'winogard'"),
        ({"isa": "sse"}, ValueError, "options.isa must be one of"),
        ({"isa": "avx2" if "neon" in native.available_isas() else "neon"}, ValueError, "has only"),
        ({"algorithm": 3}, TypeError, "algorithm's name"),
        ({"winograd": None}, ValueError, "true or false"),
    ],
)
def test_a_bad_option_changes_nothing(bad, error, message):
    before = repr(options)
    with pytest.raises(error, match=message):
        options.override(autotune=False, **bad)
    with pytest.raises(error, match=message):
        setattr(options, *next(iter(bad.items())))
    assert repr(options) == before


def chosen(compute):
    with _planning.recording() as choices:
        compute()
    return choices[-1]


@pytest.mark.parametrize(
    ("forced", "message"),
    [
        ({"algorithm": "magic"}, "'magic', which cannot run forward .* are .*direct"),
        ({"algorithm": "vendor"}, "options.vendor is False"),
        ({"algorithm": "winograd", "winograd": False}, "cannot run .*: .*winograd"),
        ({"algorithm": "depthwise"}, "'depthwise', which cannot run forward on float32 n1 c16>16"),
    ],
)
def test_a_forced_algorithm_says_why_it_cannot_run(forced, message):
    case = Case(16, 16, (8, 8))
    with options.override(**forced), pytest.raises(RuntimeError, match=message):
        case.ours(*case.tensors()[:2])


def test_a_forced_algorithm_runs_every_pass(device):
    layer_input, weight, _ = (
        t.requires_grad_() for t in Case(1, 1, (9,), groups=4).tensors(device)
    )
    with options.override(algorithm="DIRECT"), _planning.recording() as choices:
        functional.conv1d(layer_input, weight, groups=4).sum().backward()
    ops = "forward", "input_grad", "weight_grad"
    assert [(choice.op, choice.algorithm) for choice in choices] == [(op, "direct") for op in ops]


@pytest.mark.skipif("avx512" not in native.available_isas(), reason="AMX implies AVX-512")
@pytest.mark.parametrize("amx", [False, True])
def test_on_cpu_only_half_types_with_amx_go_to_vendor(amx):
    def vendor_passes(dtype, dilation, **more):
        case = Case(4, 4, (8, 8), dilation=dilation)
        passes = case.passes(*case.tensors(dtype=dtype))
        with options._override_state(vendor=True, amx_dtypes=["bfloat16"] * amx, **more):
            return [name for name, run in passes.items() if chosen(run).algorithm == "vendor"]

    assert vendor_passes(torch.bfloat16, 1) == ["forward", "input_grad", "weight_grad"] * amx
    assert vendor_passes(torch.bfloat16, 2) == ["forward", "input_grad"] * amx
    assert vendor_passes(torch.bfloat16, 1, isa="avx2") == []
    assert vendor_passes(torch.float32, 1) == []


def test_the_cache_is_bounded(request):
    native.reset_jobs(capacity=3)
    request.addfinalizer(native.reset_jobs)
    for length in (*range(3, 10), 3):
        output = functional.conv1d(torch.ones(1, 1, length), torch.ones(1, 1, 3))
        assert output.tolist() == [[[3] * (length - 2)]]
    assert native.remembered_jobs() == 3


def test_problems_that_differ_never_share_an_entry(device):
    def run(input=(1, 4, 8, 8), weight=(4, 4, 3, 3), dtype=torch.float32, last=False, **more):
        input, weight = (torch.ones(shape, dtype=dtype, device=device) for shape in (input, weight))
        input = input.contiguous(memory_format=torch.channels_last) if last else input
        with options.override(**more.pop("override", {})):
            functional.conv_bias_activation(input, weight, **more)

    changes = [
        {},
        {"input": (2, 4, 8, 8)},
        {"input": (1, 4, 8, 9)},
        {"weight": (5, 4, 3, 3)},
        {"weight": (4, 4, 3, 2)},
        {"weight": (4, 2, 3, 3), "groups": 2},
        {"dilation": 2},
        {"stride": 2},
        {"padding": [(1, 0), (0, 0)]},
        {"padding": [(0, 1), (0, 0)]},
        {"padding": "same"},
        {"dtype": torch.float16},
        {"last": True},
        {"activation": "tanh"},
        {"side_input": torch.ones(1, 4, 6, 6, device=device)},
        {"override": {"winograd": False}},
        {"override": {"autotune": True}},
        {"override": {"algorithm": "direct"}},
    ]
    native.reset_jobs()
    for count, change in enumerate(changes, 1):
        run(**change)
        run(**change)
        assert native.remembered_jobs() == count, change


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("autotune", [False, True])
def test_cuda_graphs_capture_every_pass(autotune):
    case = Case(16, 16, (12, 12), dilation=2)
    tensors = case.tensors("cuda")
    passes, graph = case.passes(*tensors).values(), torch.cuda.CUDAGraph()
    with options.override(autotune=autotune), torch.cuda.graph(graph):
        results = [compute() for compute in passes]
    tensors[0].mul_(2)
    graph.replay()
    torch.testing.assert_close(results, [compute() for compute in passes])
