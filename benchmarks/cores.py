"""Many cores: what can be predicted on a few, and what can only be measured on many."""

import argparse
import copy
import functools
import time
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

import dilconv
from benchmarks import contenders, tables
from benchmarks.child import Child
from benchmarks.contenders import Call, progress
from benchmarks.layers import Layer, in_format
from benchmarks.results import Result, Row
from dilconv._cli.networks import NETWORKS
from dilconv._cli.timing import LEAST_SAMPLES, geometric_mean
from dilconv._runtime import planning
from dilconv._runtime.library import native

PLANNED_THREADS = (2, 16, 64)
# A thread that spins while it waits would count as work.
SLEEPING_THREADS = {"OMP_WAIT_POLICY": "passive", "GOMP_SPINCOUNT": "0", "KMP_BLOCKTIME": "0"}


def _processor_seconds(call: Call) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def _waking_seconds() -> float:
    """What a round with nothing to do costs all of torch's threads together."""
    barely_parallel = torch.zeros(1 << 16, dtype=torch.uint8)
    return min(_processor_seconds(barely_parallel.neg_) for _ in range(5))


def _timed_rounds(step: Call) -> list[tuple[int, float, float]]:
    """Each round's workers, its tasks' seconds, and its busiest worker's: the least of 3 runs."""
    runs = []
    for _ in range(LEAST_SAMPLES):
        native.start_timing_tasks()
        try:
            step()
        finally:
            runs.append(native.finish_timing_tasks())
    return [
        (same[0][0], min(run[2] for run in same), min(run[3] for run in same))
        for same in zip(*runs, strict=True)
    ]


def _predict(layer: Layer, memory_format: str) -> Row:
    tensors = layer.tensors(torch.float32, "cpu").in_format(memory_format)
    step = contenders.ours(layer, tensors, "step")
    rounds, out_of_memory = {}, False
    for count in (1, *PLANNED_THREADS):
        torch.set_num_threads(count)
        with planning.recording() as choices:
            step()
        out_of_memory |= any("memory" in c.refusals.get("winograd", "") for c in choices)
        rounds[count] = _timed_rounds(step)

    work = dict.fromkeys(PLANNED_THREADS, float("inf"))
    waking = dict(work)
    for _ in range(LEAST_SAMPLES):
        for count in PLANNED_THREADS:
            torch.set_num_threads(count)  # which starts or ends threads, so it is not timed
            parallel_rounds = sum(workers > 1 for workers, _, _ in rounds[count])
            waking[count] = min(waking[count], parallel_rounds * _waking_seconds())
            work[count] = min(work[count], _processor_seconds(step))

    alone = sum(seconds for _, seconds, _ in rounds[1])
    net = {count: work[count] - waking[count] for count in PLANNED_THREADS}
    row: Row = {"layer": layer.name, "format": memory_format, "work 2": net[2] * 1e3}
    for count in PLANNED_THREADS[1:]:
        row[f"work {count}"] = net[count] / net[2]
        row[f"waking {count}"] = waking[count] / net[2]
        row[f"rounds {count}"] = len(rounds[count])
        row[f"efficiency {count}"] = alone / count / sum(path for _, _, path in rounds[count])
    return {**row, "Winograd refused": "for memory" if out_of_memory else None}


def predicted(args: argparse.Namespace) -> Result:
    """the total work and the predicted efficiency of a step planned for 16 and 64 threads"""
    result = Result("Plans for more cores, predicted")
    result.notes += [
        "`work 2` is the processor time in ms of a step on 2 threads, all threads together. The "
        "other `work` and `waking` columns are multiples of it. Waking threads is not in `work`.",
        "`efficiency` is predicted, not measured: the tasks' time on one thread, over the threads "
        "times the longest path through the plan's rounds, with each task timed by itself. It "
        "leaves out the call's own cost, barriers, and cores competing for memory.",
    ]
    with Child(SLEEPING_THREADS) as child:
        for layer in progress(args.layers):
            result.rows += [child.call(_predict, layer, f) for f in args.formats]
    for count, mean, worst in ((16, 1.1, 1.25), (64, 1.2, 1.5)):
        work = result.column(f"work {count}")
        result.target(f"work {count}, geometric mean", geometric_mean, work, mean, at_most=True)
        result.target(f"work {count}, every layer", max, work, worst, at_most=True)
    refused = [float(bool(row["Winograd refused"])) for row in result.rows]
    result.target("layers that lose Winograd for memory", sum, refused, 0, at_most=True)
    efficiency = result.column("efficiency 16")
    result.target("predicted efficiency 16, geometric mean", geometric_mean, efficiency, 0.8)
    result.target("predicted efficiency 16, every layer", min, efficiency, 0.6)
    return result


# The training steps of one layer or model, by side and memory format.
Steps = Mapping[tuple[str, str], Call]


def _layer_steps(layer: Layer, args: argparse.Namespace) -> Steps:
    return {
        (side, f): build(layer, tensors, "step")
        for f, tensors in contenders.in_formats(layer, torch.float32, args).items()
        for side, build in (("ours", contenders.ours), ("torch", contenders.stock))
    }


def _train(model: nn.Module, input: Tensor) -> None:
    model.zero_grad()
    model(input).square().mean().backward()


def _model_steps(name: str, args: argparse.Namespace) -> Steps:
    build, shape = NETWORKS[name]
    torch.manual_seed(0)
    steps = {}
    for f in args.formats:
        stock = build()
        for weight in stock.parameters():
            weight.data = in_format(weight.data, f) if weight.dim() > 2 else weight.data
        input = in_format(torch.randn([min(n, 8) for n in shape] if args.smoke else shape), f)
        converted = dilconv.convert(copy.deepcopy(stock))
        steps["ours", f] = contenders.with_options(functools.partial(_train, converted, input))
        steps["torch", f] = functools.partial(_train, stock, input)
    return steps


def _subjects(args: argparse.Namespace) -> Iterator[tuple[str, str, Callable[[], Steps]]]:
    """Both tables and the models, or else the layers that the command line chose."""
    groups = {"dilated" if args.whole_table else "chosen": args.layers}
    if args.whole_table:
        groups["ordinary"] = tables.read_table(tables.ORDINARY)
    for group, layers in groups.items():
        for layer in progress(layers):
            yield group, layer.name, functools.partial(_layer_steps, layer, args)
    for name in NETWORKS if args.whole_table or args.smoke else ():
        yield "models", name, functools.partial(_model_steps, name, args)


def measured(args: argparse.Namespace) -> Result:
    """a step against PyTorch from 1 thread to all cores, on both tables and three models"""
    most = args.threads
    # Few threads take most of the time, so 2 is left out on a large machine.
    powers = {1 << power for power in range(most.bit_length())} - ({2} if most > 4 else set())
    counts = sorted({most, *powers})
    result = Result("Scaling with cores, measured")
    result.notes.append(
        "`ratio N` is PyTorch's time for a training step on N threads over ours, and `speed-up` "
        f"a side's time on 1 thread over its time on {most}. Each side is in the memory format "
        f"that is faster for it on {most} threads."
    )
    for group, name, make_steps in _subjects(args):
        steps, times = make_steps(), {}
        for count in reversed(counts):
            torch.set_num_threads(count)
            taken = contenders.timed(steps, args, share=0.1)
            fastest = {key[0]: key for key in sorted(taken, key=taken.__getitem__, reverse=True)}
            steps = {key: steps[key] for key in fastest.values()}
            times[count] = {side: taken[key] for side, key in fastest.items()}
        torch.set_num_threads(most)
        row: Row = {"table": group, "layer": name, f"our ms {most}": times[most]["ours"] * 1e3}
        row |= {f"ratio {n}": times[n]["torch"] / times[n]["ours"] for n in counts}
        row |= {
            f"{side} speed-up": times[1][side] / times[most][side] for side in ("ours", "torch")
        }
        result.rows.append(row)
    for group, mean in (("dilated", 3), ("ordinary", 1), ("models", 1), ("chosen", 1)):
        for count in counts:
            ratios = result.column(f"ratio {count}", table=group)
            result.target(f"{group} on {count}, geometric mean", geometric_mean, ratios, mean)
            result.target(f"{group} on {count}, the least", min, ratios, 1)
    return result
