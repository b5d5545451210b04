"""Options, the rules that choose an algorithm, the plan cache and the autotuner."""

import types

import pytest
import torch
from conv_cases import Case

from dilconv import _cpu, functional, options
from dilconv._ops.conv import kernels, vendor
from dilconv._runtime import autotune as _autotune
from dilconv._runtime import planning as _planning
from dilconv._runtime.options import Options

CPU = torch.device("cpu")


def test_the_environment_presets_options():
    assert repr(Options({})) == (
        "options(algorithm=None, winograd=True, vendor=True, autotune=None, "
        f"isa={_cpu.available_isas()[-1]!r})"
    )
    values = {"ALGORITHM": "Direct", "WINOGRAD": "0", "VENDOR": "False", "AUTOTUNE": "on"}
    preset = Options({f"DILCONV_{name}": v for name, v in {**values, "ISA": "GENERIC"}.items()})
    assert preset._state[:5] == ("direct", False, False, True, "generic")
    with pytest.raises(ValueError, match="DILCONV_VENDOR must be true or false, got 'maybe'"):
        Options({"DILCONV_VENDOR": "maybe"})


def test_overrides_nest_and_undo_only_themselves():
    local = Options({})
    with pytest.raises(KeyError), local.override(winograd=False, isa="generic"):
        with local.override(winograd=True):
            assert (local.winograd, local.isa) == (True, "generic")
        assert not local.winograd
        local.autotune = True
        raise KeyError
    assert local._state == Options({"DILCONV_AUTOTUNE": "1"})._state


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"winogard": False}, AttributeError, "no option 'winogard'"),
        ({"isa": "sse"}, ValueError, "options.isa must be one of"),
        ({"isa": "avx2" if "neon" in _cpu.available_isas() else "neon"}, ValueError, "has only"),
        ({"algorithm": 3}, TypeError, "algorithm's name"),
        ({"winograd": None}, ValueError, "true or false"),
    ],
)
def test_a_bad_option_changes_nothing(bad, error, message):
    local = Options({})
    with pytest.raises(error, match=message):
        local.override(vendor=False, **bad)
    with pytest.raises(error, match=message):
        setattr(local, *bad.popitem())
    assert local._state == Options({})._state


def chosen(compute):
    with _planning.recording() as choices:
        compute()
    return choices[-1]


@pytest.mark.parametrize(
    ("forced", "message"),
    [
        ({"algorithm": "fft"}, "'fft', which cannot run forward .* are .*direct"),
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


@pytest.mark.skipif("avx512" not in _cpu.available_isas(), reason="AMX implies AVX-512")
@pytest.mark.parametrize("amx", [False, True])
def test_on_cpu_only_half_types_with_amx_go_to_vendor(amx, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    monkeypatch.setattr(kernels, "cache", _planning.PlanCache())

    def vendor_passes(dtype, dilation, **more):
        case = Case(4, 4, (8, 8), dilation=dilation)
        passes = case.passes(*case.tensors(dtype=dtype))
        with options.override(vendor=True, **more):
            return [name for name, run in passes.items() if chosen(run).algorithm == "vendor"]

    assert vendor_passes(torch.bfloat16, 1) == ["forward", "input_grad", "weight_grad"] * amx
    assert vendor_passes(torch.bfloat16, 2) == ["forward", "input_grad"] * amx
    assert vendor_passes(torch.bfloat16, 1, isa="avx2") == []
    assert vendor_passes(torch.float32, 1) == []


def test_the_cache_is_bounded():
    cache = _planning.PlanCache(capacity=3)
    for key in range(10):
        cache.put(key, str(key))
    assert [cache.get(key) for key in range(6, 10)] == [None, "7", "8", "9"]
    assert len(cache) == 3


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
    kernels.cache.clear()
    for count, change in enumerate(changes, 1):
        run(**change)
        run(**change)
        assert len(kernels.cache) == count, change


class Race:
    """Imaginary algorithms on an injected clock. `vendor` takes 4 seconds."""

    def __init__(self, monkeypatch, **seconds):
        self.seconds = {"vendor": 4.0, **seconds}
        self.costs = dict.fromkeys(seconds, 1.0)
        self.results = {}
        self.now = 0.0
        self.calls = []
        monkeypatch.setattr(_autotune, "read_clock", lambda device: self.now)

    def plans(self, library, settings):
        return [
            types.SimpleNamespace(algorithm=name, variant="", refusal="", cost=cost)
            for name, cost in self.costs.items()
        ]

    def trial(self, plan):
        name = plan.algorithm if plan else "vendor"
        self.calls.append(name)
        self.now += self.seconds[name]
        result = self.results.get(name, torch.ones(4))
        if isinstance(result, Exception):
            raise result
        return result

    def choose(self, place="last", autotune=True, **more):
        with options.override(vendor=True, autotune=autotune, **more):
            return _planning.choose(
                "forward", "x", CPU, self.plans, vendor=place, forcible=True, trial=self.trial
            )


def test_the_fastest_wins_within_the_budget(monkeypatch):
    race = Race(monkeypatch, direct=3.0, close=1.1, best=1.0)
    choice = race.choose()
    assert choice.algorithm == "best"
    assert choice.timings == pytest.approx({"direct": 3.0, "close": 1.1, "best": 1.0})
    assert race.now <= 20
    assert race.calls.count("best") > race.calls.count("direct") == 2


def test_vendor_races_where_it_comes_first(monkeypatch):
    assert Race(monkeypatch, direct=5.0).choose("first").algorithm == "vendor"
    assert Race(monkeypatch, direct=3.0).choose("first").algorithm == "direct"


@pytest.mark.parametrize("wrong", [1.1, float("nan")])
@pytest.mark.parametrize(("place", "reference"), [("first", "vendor"), ("last", "direct")])
def test_a_wrong_candidate_is_dropped_with_a_warning(place, reference, wrong, monkeypatch):
    race = Race(monkeypatch, quick=1.0, direct=3.0)
    race.results["quick"] = torch.tensor([1, 1, 1, wrong])
    with pytest.warns(UserWarning, match=f"drops quick .* disagrees with {reference}"):
        choice = race.choose(place)
    assert choice.algorithm == "direct"
    assert "disagrees" in choice.refusals["quick"]


def test_candidates_that_do_not_fit_or_cannot_win_are_skipped(monkeypatch):
    race = Race(monkeypatch, direct=3.0, hungry=1.0, hopeless=1.0)
    race.results["hungry"], race.costs["hopeless"] = torch.OutOfMemoryError(), 100.0
    choice = race.choose()
    assert list(choice.timings) == ["direct"]
    assert "does not fit" in choice.refusals["hungry"]
    assert "hopeless" not in race.calls


def test_rules_choose_when_timing_is_not_allowed(monkeypatch):
    race = Race(monkeypatch, direct=1.0, cheap=2.0)
    race.costs["cheap"] = 0.5
    assert race.choose(autotune=None).algorithm == "cheap"
    assert race.choose("first", autotune=False).algorithm == "vendor"
    assert race.choose(algorithm="direct").algorithm == "direct"
    with monkeypatch.context() as patch:
        patch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        assert race.choose().algorithm == "cheap"
    monkeypatch.setattr(_planning, "may_remember", lambda device: False)  # as in graph capture
    assert race.choose().algorithm == "cheap"
    assert not race.calls


@pytest.mark.parametrize("benchmark", [False, True])
def test_cuda_follows_cudnn_benchmark(benchmark):
    with torch.backends.cudnn.flags(benchmark=benchmark):
        assert _autotune.is_wanted(torch.device("cuda")) == benchmark
        assert not _autotune.is_wanted(CPU)


def test_real_kernels_are_timed_once(device, monkeypatch):
    ticks = []
    monkeypatch.setattr(_autotune, "read_clock", lambda device: ticks.append(0) or len(ticks))
    monkeypatch.setattr(kernels, "cache", _planning.PlanCache())
    monkeypatch.setattr(vendor, "comes_first", lambda problem: True)
    case = Case(16, 16, (12, 12), dilation=2)
    tensors = case.tensors(device)
    expected = case.stock_passes(*tensors)
    for name, compute in case.passes(*tensors).items():
        with options.override(autotune=True, vendor=True):
            assert len(chosen(compute).timings) > 1
            count = len(ticks)
            torch.testing.assert_close(compute().cpu().double(), expected[name], rtol=0, atol=1e-3)
        assert len(ticks) == count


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
