"""Many threads and other machines' caches: the same answers, repeatably, in bounded memory."""

import pytest
import torch
from conv_cases import Case, limit, offered_plans, threads

import dilconv
from benchmarks import tables
from dilconv._runtime.library import native

MIB = 1 << 20
# Levels 1 to 3 in bytes, and the cores that share level 3.
CACHES = {"small": (16 << 10, 64 << 10, MIB, 4), "large": (128 << 10, 4 * MIB, 256 * MIB, 64)}
THREADS = [1, 3, 7, 32, 64]


def one_of_each_kind(plans):
    """Winograd's tiles divide their work alike, so each of its schedules is run on only one."""
    kinds = {}
    for plan in plans:
        kinds.setdefault((plan.algorithm, plan.variant.rpartition(" by ")[2]), plan)
    return kinds.values()


# Each has enough work to wake 64 threads.
@pytest.mark.parametrize("name", ["forward", "input_grad", "weight_grad"])
@pytest.mark.parametrize(
    ("case", "layout", "algorithms"),
    [
        (Case(200, 72, (37, 39), dilation=2), "last", {"direct", "winograd"}),
        (Case(12, 10, (22, 32, 34), (3, 5, 3), groups=1), "first", {"narrow", "winograd"}),
        (Case(1, 1, (40, 42), 13, dilation=2, groups=480), "last", {"depthwise"}),
    ],
    ids=["wide", "narrow", "depthwise"],
)
def test_every_algorithm_on_any_machine(case, layout, algorithms, name):
    tensors = case.tensors(layout=layout)
    compute = case.passes(*tensors)[name]
    expected = case.passes(*(tensor.double() for tensor in tensors))[name]()
    norm, expected, seen = expected.norm(), expected.float(), set()
    for turn, count in enumerate([*THREADS, 64]):
        caches = CACHES[["small", "large"][(turn + len(name)) % 2]]
        with threads(count), dilconv.options._override_state(caches=caches):
            plans = offered_plans(compute)
            cheapest = min(plan.cost for plan in plans)
            for plan in one_of_each_kind(plans):
                # Another of the cases suits it.
                if plan.algorithm not in algorithms and plan.cost > 2 * cheapest:
                    continue
                seen.add(plan.algorithm)
                forced = {"algorithm": plan.algorithm, "variant": plan.variant}
                with dilconv.options._override_state(**forced):
                    result, again = compute(), compute()
                label = count, caches, forced
                assert (result - expected).norm() <= limit(result.dtype, plan.algorithm) * norm, (
                    label
                )
                assert torch.equal(result, again), label
    assert seen >= algorithms


def plans_of(layer, name):
    axes = layer.size, layer.kernel, layer.dilation, layer.stride
    padding = tuple((cells, cells) for cells in layer.padding)
    channels = layer.in_channels // layer.groups, layer.out_channels // layer.groups
    case = Case(*channels, *axes, padding, layer.groups, layer.batch)
    with dilconv.options._override_state(poison=False):
        return offered_plans(case.passes(*map(torch.empty, layer.shapes))[name])


@pytest.mark.parametrize("name", ["forward", "weight_grad"])
@pytest.mark.parametrize("count", [8, 64])
def test_the_memory_promise_holds_and_costs_no_layer_winograd(count, name):
    for layer in tables.read_table(tables.DILATED):
        with threads(count), dilconv.options._override_state(caches=CACHES["large"]):
            plans = plans_of(layer, name)
        weights = 4 * torch.Size(layer.shapes[1]).numel()
        promised = (128 + 4 * (count - 8)) * MIB + 3 * weights
        for plan in plans:
            assert plan.workspace <= promised, (layer.name, plan.algorithm, plan.variant)
        assert "winograd" in {plan.algorithm for plan in plans} or max(layer.stride) > 1, layer.name


def rounds_of(compute):
    """Each round's workers and tasks."""
    native.start_timing_tasks()
    try:
        compute()
    finally:
        rounds = native.finish_timing_tasks()
    assert all(0 <= longest <= work + 1e-9 for _, _, work, longest in rounds)
    return [(workers, tasks) for workers, tasks, _, _ in rounds]


@pytest.mark.parametrize("name", ["forward", "input_grad", "weight_grad"])
def test_a_pass_takes_the_threads_that_it_can_feed(name):
    tiny, small_map = Case(8, 8, (8, 8)), Case(512, 512, (14, 14))
    with threads(64):
        assert max(rounds_of(tiny.passes(*tiny.tensors())[name]))[0] == 1
        rounds = rounds_of(small_map.passes(*small_map.tensors())[name])
    assert min(rounds)[0] >= 24
    assert len(rounds) <= 4


@pytest.mark.parametrize("name", ["forward", "input_grad", "weight_grad"])
def test_every_thread_flushes_subnormals_as_the_caller_does(name):
    case = Case(32, 32, (96, 96))
    input, weight, grad = case.tensors()
    # Each product is subnormal, but not each sum.
    tensors = input * 1e-19, weight * 1e-20, grad * 1e-20
    compute = case.passes(*tensors)[name]
    with threads(3), dilconv.options.override(algorithm="direct"):
        kept = compute()  # which starts the threads
        if not torch.set_flush_denormal(True):
            pytest.skip("this processor cannot flush them")
        flushed = [compute() for _ in range(5)]
        torch.set_flush_denormal(False)
        assert torch.equal(compute(), kept)
    assert kept.count_nonzero() > 0.99 * kept.numel()
    assert all(result.count_nonzero() < 0.5 * kept.numel() for result in flushed)
    assert all(torch.equal(result, flushed[0]) for result in flushed)


def test_blocks_follow_the_caches():
    case = Case(32, 32, (200, 200))
    compute = case.passes(*case.tensors())["forward"]
    tasks = {}
    for name, caches in CACHES.items():
        with threads(1), dilconv.options._override_state(caches=caches, algorithm="direct"):
            tasks[name] = rounds_of(compute)[-1][1]
    assert tasks["small"] > 2 * tasks["large"]


@pytest.mark.parametrize("name", ["forward", "input_grad"])
def test_narrow_is_not_chosen_for_weights_that_outgrow_the_cache(name):
    case = Case(256, 256, (64, 64), dilation=2)
    compute = case.passes(*case.tensors())[name]
    with threads(2), dilconv.options._override_state(caches=(32 << 10, MIB // 2, 32 * MIB, 8)):
        plans = offered_plans(compute)
    direct, narrow = (min(p.cost for p in plans if p.algorithm == a) for a in ("direct", "narrow"))
    assert narrow > 1.2 * direct


def test_a_workspace_is_kept_until_it_is_released():
    case = Case(64, 64, (40, 40))
    compute = case.passes(*case.tensors())["forward"]
    dilconv.release_memory()
    expected = compute()
    kept = native.workspace_bytes()
    compute()
    assert native.workspace_bytes() == kept > 0
    dilconv.release_memory()
    assert native.workspace_bytes() == 0
    assert torch.equal(compute(), expected)
