"""Measures dilconv against its peers."""

import argparse
import fnmatch
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import dilconv
from benchmarks import (
    cores,
    cost_model,
    gpu,
    inference,
    long_kernels,
    machine,
    model_layers,
    overhead,
    pools,
    product,
    runtime,
    sass,
    saving,
    scaling,
    streaming,
    sweep,
    tables,
    training,
    whole_models,
    windows,
    zoo,
)
from benchmarks.contenders import PASSES
from benchmarks.layers import FORMATS, Layer, first_of_each_family
from benchmarks.results import Result

SUITES: dict[str, Callable[[argparse.Namespace], Result]] = {
    "step": training.step,
    "huge-pages": training.huge_pages,
    "ordinary": training.ordinary,
    "sweep": sweep.sweep,
    "passes": training.passes,
    "direct": training.direct,
    "product": product.product,
    "avx2": training.avx2,
    "bfloat16": training.bfloat16,
    "half": training.half,
    "forward": inference.forward,
    "long": long_kernels.long,
    "rates": long_kernels.rates,
    "filters": long_kernels.filters,
    "fused": inference.fused,
    "int8": inference.int8,
    "choice": cost_model.choice,
    "memory": scaling.memory,
    "size": scaling.size,
    "tiny": overhead.tiny,
    "vendor-route": overhead.vendor_route,
    "import": overhead.import_time,
    "threads": scaling.threads,
    "cores": cores.predicted,
    "real-cores": cores.measured,
    "models": whole_models.inference,
    "volume": whole_models.volume,
    "model-training": whole_models.training,
    "model-layers": model_layers.layers,
    "stream-amp": streaming.amp,
    "stream-vocoder": streaming.vocoder,
    "stream-denoiser": streaming.denoiser,
    "c-models": runtime.models,
    "c-amp": runtime.amp,
    "windows": windows.windows,
    "pools": pools.pools,
    "gpu": gpu.gpu,
    "instructions": sass.instructions,
    "occupancy": sass.occupancy,
}
TABLES: dict[str, Callable[[argparse.Namespace], list[Layer]]] = {
    "dilated": lambda args: tables.read_table(tables.DILATED),
    "ordinary": lambda args: tables.read_table(tables.ORDINARY),
    "long": lambda args: tables.read_table(tables.LONG),
    "sweep": lambda args: sweep.sweep_layers(seed=args.seed),
}
CUDA_SUITES = ("gpu", "fused", "int8", "windows", "pools", "models", "model-training")
PRECISIONS = ("float32", "tf32", "bfloat16")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {k:14} {run.__doc__}" for k, run in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", help="default: step, or gpu with --device cuda")
    add("--layer", nargs="+", metavar="GLOB", help="only these layers, from any table")
    add("--family", nargs="+", metavar="GLOB", help="only these families")
    add("--pass", nargs="+", dest="passes", choices=(*PASSES, "step"))
    add("--format", nargs="+", dest="formats", choices=FORMATS, default=FORMATS)
    add("--model", nargs="+", dest="models", choices=zoo.MODELS, default=list(zoo.MODELS))
    add("--pool", nargs="+", dest="pools", metavar="GLOB", default=["*"], help="only these pools")
    add("--precision", nargs="+", dest="precisions", choices=PRECISIONS, default=PRECISIONS)
    add("--arch", nargs="+", dest="architectures", choices=sass.MULTIPROCESSORS, help="of GPUs")
    add("--table", help=f"{', '.join(TABLES)} or a CSV file; default: the suite's own")
    add("--seed", type=int, default=0, help="of the sweep's layers")
    add("--random", type=int, default=200, help="how many random layers `choice` adds")
    add("--budget", type=float, help="seconds per contender; default 0.15, or 0.03 on CUDA")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--cpu-time", action="store_true", help="one thread and its CPU time, for a busy machine")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--ours-only", action="store_true", help="race no peers")
    add("--no-compile", dest="compile", action="store_false", help="race no stock torch.compile")
    add("--full", action="store_true", help="run all that a suite would only sample")
    add("--smoke", action="store_true", help="tiny shapes, only to see that a suite runs")
    add("--out", type=Path, help="write each suite's JSON and Markdown, and the plot, here")
    return parser


def _table(suite: str, args: argparse.Namespace) -> list[Layer]:
    if args.table in TABLES:
        return TABLES[args.table](args)
    if args.table:
        return tables.read_table(Path(args.table))
    if args.layer:
        return [layer for read in TABLES.values() for layer in read(args)]
    return TABLES.get(suite, TABLES["dilated"])(args)


def _select_layers(suite: str, args: argparse.Namespace) -> list[Layer]:
    def matches(name: str, globs: list[str] | None) -> bool:
        return any(fnmatch.fnmatch(name, glob) for glob in globs or ["*"])

    layers = [
        layer
        for layer in _table(suite, args)
        if matches(layer.name, args.layer) and matches(layer.family, args.family)
    ]
    if args.smoke:
        return [layer.shrunk() for layer in first_of_each_family(layers)]
    return [layer.filling_a_gpu() for layer in layers] if args.device == "cuda" else layers


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    args = parser.parse_args(arguments)
    cuda = args.device == "cuda"
    args.suites = args.suites or ["gpu" if cuda else "step"]
    known = CUDA_SUITES if cuda else SUITES
    if unknown := [name for name in args.suites if name not in known]:
        parser.error(f"no {args.device} suite {unknown[0]!r}: there are {', '.join(known)}")
    if cuda and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU")
    if args.cpu_time:
        if cuda or {"threads", "cores", "real-cores"} & set(args.suites):
            parser.error("--cpu-time counts one CPU thread: not CUDA, nor a suite of many")
        args.threads = 1
    try:
        args.layers_of = {suite: _select_layers(suite, args) for suite in args.suites}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not all(args.layers_of.values()):
        parser.error("no layer of the table passes the filters")
    if args.budget is None:
        args.budget = 0.001 if args.smoke else 0.03 if cuda else 0.15
    return args


def main(arguments: Sequence[str] | None = None) -> None:
    args = _parse(arguments)
    torch.set_num_threads(args.threads)
    torch.backends.cudnn.benchmark = args.device == "cuda"
    print(machine.describe(args.device))
    for name in args.suites:
        start = time.perf_counter()
        args.layers = args.layers_of[name]
        args.save = functools.partial(saving.save, name, args=args)  # for a long suite, as it goes
        args.whole_table = args.layers == tables.read_table(tables.DILATED)
        with dilconv.options.override(vendor=False):
            result = SUITES[name](args)
        if args.smoke or args.layer or args.family:
            result.notes.append("The summary covers the chosen layers only.")
        print(f"\n{result.render()}\n\n{name} took {time.perf_counter() - start:.0f} s", flush=True)
        saving.save(name, result, args)


if __name__ == "__main__":
    main()
