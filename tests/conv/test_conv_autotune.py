"""The autotuner: its race on an injected clock, and on real kernels."""

import pytest
import torch
from conv_cases import Case

from dilconv import functional, options
from dilconv._runtime import planning
from dilconv._runtime.library import native

SOUND, DISAGREES, OUT_OF_MEMORY = range(3)
CASE = Case(16, 16, (12, 12), dilation=2)


class Race:
    """Imaginary candidates, each with its seconds a call. `vendor` has no estimate."""

    def __init__(self, *, favoured=False, estimates=None, verdicts=None, **seconds):
        names, self.log = list(seconds), []
        estimates = {**dict.fromkeys(names, 1.0), "vendor": 0.0, **(estimates or {})}

        def check(i):
            self.log.append((names[i], "check"))
            return (verdicts or {}).get(names[i], SOUND)

        def time(i, calls):
            self.log.append((names[i], calls))
            given = seconds[names[i]]
            return given.pop(0) if isinstance(given, list) else given

        winner, outcomes = native.race([estimates[name] for name in names], favoured, check, time)
        self.winner = names[winner] if winner >= 0 else None
        self.outcomes = dict(zip(names, outcomes, strict=True))

    def runs(self, name):
        return [what for who, what in self.log if who == name]


def test_each_is_warmed_up_and_only_contenders_are_timed_again():
    race = Race(direct=3.0, close=1.1, best=1.0)
    assert race.winner == "best"
    assert race.outcomes == {"direct": 3.0, "close": 1.1, "best": 1.0}
    assert race.runs("direct") == ["check", 1]
    assert race.runs("close") == race.runs("best") == ["check", 1, 1, 1, 1]


def test_short_kernels_are_timed_in_batches():
    assert Race(direct=1e-5, other=1.1e-5).runs("direct") == ["check", 1, 16, 16, 16]


@pytest.mark.parametrize(
    ("favoured", "ours", "winner"),
    [(True, 5.0, "vendor"), (True, 3.8, "vendor"), (True, 3.5, "direct"), (False, 3.8, "direct")],
)
def test_only_a_clear_win_beats_the_favourite(favoured, ours, winner):
    assert Race(favoured=favoured, vendor=4.0, direct=ours).winner == winner


def test_one_slow_call_does_not_put_out_the_favourite():
    assert Race(favoured=True, vendor=[9.0, 1.0], direct=2.0).winner == "vendor"


def test_the_wrong_the_hungry_and_the_hopeless_are_never_timed():
    race = Race(
        estimates={"hopeless": 100.0},
        verdicts={"wrong": DISAGREES, "hungry": OUT_OF_MEMORY},
        direct=3.0,
        **dict.fromkeys(("wrong", "hungry", "hopeless"), 1.0),
    )
    assert race.winner == "direct"
    assert "disagrees" in race.outcomes["wrong"]
    assert "does not fit" in race.outcomes["hungry"]
    assert (race.runs("wrong"), race.runs("hopeless")) == (["check"], [])


def test_a_hopeless_reference_runs_once():
    race = Race(estimates={"direct": 100.0}, direct=100.0, quick=1.0)
    assert (race.winner, race.runs("direct")) == ("quick", ["check"])


def test_there_is_no_winner_when_nothing_fits():
    assert Race(verdicts={"direct": OUT_OF_MEMORY}, direct=1.0).winner is None


def chosen(compute):
    with planning.recording() as choices:
        result = compute()
    return choices[-1], result


@pytest.mark.parametrize("vendor", [False, True])
def test_real_kernels_are_raced_once(vendor, device):
    tensors = CASE.tensors(device)
    expected = CASE.stock_passes(*tensors)
    for name, compute in CASE.passes(*tensors).items():
        with options.override(autotune=True, vendor=vendor):
            (first, _), (second, result) = chosen(compute), chosen(compute)
        assert len(first.timings) > 1
        assert ("vendor" in first.timings) == vendor
        assert second == first
        torch.testing.assert_close(result.cpu().double(), expected[name], rtol=0, atol=1e-3)


@pytest.mark.parametrize("wrong", [1.1, float("inf")])
def test_a_candidate_that_disagrees_is_dropped_with_a_warning(wrong, monkeypatch, request):
    native.reset_jobs()
    request.addfinalizer(native.reset_jobs)
    convolution = torch.convolution
    # The reference is the one that can be changed from here.
    monkeypatch.setattr(torch, "convolution", lambda *a: convolution(*a).nan_to_num() * 1.1)
    input, weight, _ = CASE.tensors()
    input[0, 0, 0, 0] = wrong
    with (
        options.override(autotune=True, vendor=True),
        pytest.warns(UserWarning, match="drops .* disagrees with vendor's"),
    ):
        choice, _ = chosen(lambda: CASE.ours(input, weight))
    assert (choice.algorithm, list(choice.timings)) == ("vendor", ["vendor"])
    assert "disagrees" in choice.refusals["direct"]


def test_a_large_result_is_checked_in_every_channel(monkeypatch, request):
    request.addfinalizer(native.reset_jobs)
    convolution, scales = torch.convolution, torch.tensor([1, 1, 1, 1.1]).view(4, 1, 1)
    monkeypatch.setattr(torch, "convolution", lambda *a: convolution(*a) * scales)
    input = torch.randn(1, 4, 600, 600).to(memory_format=torch.channels_last)
    with options.override(autotune=True, vendor=True), pytest.warns(UserWarning, match="disagrees"):
        choice, _ = chosen(lambda: functional.conv2d(input, torch.ones(4, 4, 1, 1)))
    assert choice.algorithm == "vendor"


def test_there_is_no_race_on_a_device_that_the_library_cannot_serve(without_libraries):
    input, weight, _ = CASE.tensors()
    with options.override(autotune=True):
        choice, result = chosen(lambda: CASE.ours(input, weight))
    assert (choice.algorithm, choice.timings) == ("vendor", {})
    torch.testing.assert_close(result, CASE.stock(input, weight), rtol=0, atol=1e-4)


def test_rules_choose_when_timing_is_not_allowed(monkeypatch):
    compute = CASE.passes(*CASE.tensors())["forward"]
    torch.backends.cudnn.benchmark = True  # which only CUDA follows
    for override in ({"autotune": None}, {"autotune": True, "algorithm": "direct"}):
        with options.override(**override):
            assert not chosen(compute)[0].timings
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    with options.override(autotune=True):
        assert not chosen(compute)[0].timings


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("benchmark", [False, True])
def test_cuda_follows_cudnn_benchmark(benchmark):
    torch.backends.cudnn.benchmark = benchmark
    assert bool(chosen(CASE.passes(*CASE.tensors("cuda"))["forward"])[0].timings) == benchmark
