"""Instruction counts and occupancy of the CUDA kernels, read from their machine code.

It needs nvcc, cuobjdump and c++filt, but no GPU, and says nothing about time.
"""

import argparse
import functools
import math
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.results import Result

SOURCES = Path(__file__).parents[1] / "csrc"
# KiB of shared memory on a multiprocessor, and the most threads that it holds.
MULTIPROCESSORS = {
    "sm_80": (164, 2048),
    "sm_86": (100, 1536),
    "sm_89": (100, 1536),
    "sm_90": (228, 2048),
    "sm_120": (100, 1536),
}
TOOLS = ("nvcc", "cuobjdump", "nvdisasm", "c++filt")
REGISTERS = 65536
GEMM_THREADS = 128
TYPES = {"float32": "float", "bfloat16": "BFloat16"}


class Instruction(NamedTuple):
    text: str
    target: int | None  # the position that it may branch to

    @property
    def opcode(self) -> str:
        return self.text.split()[self.text.startswith("@")]

    @property
    def is_conditional(self) -> bool:
        return bool(re.search(r"^@|\bU?P\d", self.text))


class Kernel(NamedTuple):
    name: str
    registers: int
    stack_bytes: int
    code: list[Instruction]


class Case(NamedTuple):
    name: str
    source: str
    symbol: str  # with {} for the element type
    results: int  # of one thread
    trips: tuple[int, ...]  # of its nested loops, outermost first
    limit: int
    stores: int | None = None  # given, the count leaves out the epilogue's optional steps


def _pool(name: str, kind: int, trips: tuple[int, ...] = (1, 3, 3)) -> Case:
    return Case(name, "window/pool.cu", f"Pool<{{}}, (Kind){kind}>", 8, trips, 100)


def _depthwise(name: str, across: int, stores: int) -> Case:
    symbol = f"StripForward<{{}}, StripShape<4, 8, 3, 3, (Across){across}>"
    return Case(name, "conv/strips/forward.cu", symbol, 32, (1, 1, 1, 3), 30, stores)


CASES = (
    _pool("3x3 max pool", 0),
    _pool("3x3 max pool with indices", 1),
    _pool("3x3 average pool", 2),
    _pool("3x3 average pool, gradient at stride 2", 3, (1, 2, 2)),
    _pool("3x3 max pool, gradient at stride 2", 4, (1, 2, 2)),
    _pool("3x3 average pool, gradient at stride 1", 3),
    _pool("3x3 max pool, gradient at stride 1", 4),
    _depthwise("3x3 depthwise, channels last", 2, 8),
    _depthwise("3x3 depthwise, aligned rows", 3, 8),
    _depthwise("3x3 depthwise, any rows", 1, 32),
)


def _search_path() -> str:
    """NVIDIA's wheels of cuobjdump and nvdisasm install outside PATH."""
    wheels = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin")
    return os.pathsep.join([os.environ["PATH"], *map(str, wheels)])


def has_tools() -> bool:
    return all(shutil.which(tool, path=_search_path()) for tool in TOOLS)


def _output(*command: str | Path, given: str | None = None) -> str:
    if not has_tools():
        raise SystemExit(f"this suite needs {', '.join(TOOLS)} on PATH")
    environment = {**os.environ, "PATH": _search_path()}
    return subprocess.check_output(command, input=given, text=True, env=environment)


def parse(listing: str) -> list[Instruction]:
    code = []
    for text in re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", listing):
        branch = re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)
        code.append(Instruction(text, int(branch[1], 16) // 16 if branch else None))
    return code


@functools.cache
def kernels(source: str, architecture: str) -> list[Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernels.cubin")
        flags = ["-std=c++20", "--expt-relaxed-constexpr", "-cubin", f"-arch={architecture}"]
        _output("nvcc", *flags, f"-I{SOURCES}", SOURCES / "cuda" / source, "-o", cubin)
        dump = _output("c++filt", given=_output("cuobjdump", "-res-usage", "-sass", cubin))
    dump = re.sub(r"(\w+|\(anonymous namespace\))::", "", dump)
    resources = re.findall(r"Function (.*):\s+REG:(\d+) STACK:(\d+)", dump)
    listings = dict(part.split("\n", 1) for part in dump.split("Function : ")[1:])
    return [Kernel(name, int(r), int(s), parse(listings[name])) for name, r, s in resources]


def executed(code: Sequence[Instruction], trips: Sequence[int], stores: int | None = None) -> int:
    """How many instructions a thread issues: every branch's, and a loop's once for each trip.

    With `stores`, what follows the loops counts only along the shortest way to make that many.
    """
    # Subroutines, such as a division's rare cases, and padding follow the kernel's own code.
    end = max(at for at, step in enumerate(code) if step.opcode == "EXIT") + 1
    jumps = [(step.target, at) for at, step in enumerate(code[:end]) if step.target is not None]
    loops = {first: last for first, last in jumps if first <= last}
    depths = [sum(first <= at <= last for first, last in loops.items()) for at in range(end)]
    if max(depths) != len(trips):
        raise ValueError(f"the loops are {max(depths)} deep, not {len(trips)}")
    weights = [math.prod(trips[:depth]) for depth in depths]
    if stores is None:
        return sum(weights)
    after_loops = max(loops.values()) + 1
    # The fewest instructions from each position to an exit, by the number of stores on the way.
    fewest: dict[int, dict[int, int]] = {end: {}}
    for at in reversed(range(after_loops, end)):
        step = code[at]
        ways = [{0: 0}] if step.opcode == "EXIT" else []
        if step.target is not None:
            ways.append(fewest[step.target])
        if step.is_conditional or not ways:
            ways.append(fewest[at + 1])
        fewest[at] = {
            made + step.opcode.startswith("STG"): 1 + min(way[made] for way in ways if made in way)
            for made in set().union(*ways)
        }
    tail = min(count for made, count in fewest[after_loops].items() if made >= stores)
    return sum(weights[:after_loops]) + tail


def resident_blocks(architecture: str, threads: int, registers: int, shared_bytes: int) -> int:
    """Registers are given out by eights, and a block takes 1 KiB beyond what it asks for."""
    shared_kib, most_threads = MULTIPROCESSORS[architecture]
    return min(
        most_threads // threads,
        REGISTERS // (threads * 8 * math.ceil(registers / 8)),
        shared_kib * 1024 // (shared_bytes + 1024),
    )


def _widest(kernel: Kernel, opcode: str) -> int:
    """The bits of its widest access of one kind."""
    opcodes = [step.opcode for step in kernel.code if step.opcode.startswith(opcode)]
    widths = [re.search(r"\.[US]?(8|16|64|128)\b", each) for each in opcodes]
    return max(int(width[1]) if width else 32 for width in widths)


def instructions(args: argparse.Namespace) -> Result:
    """instructions for each result of the CUDA pool and depthwise kernels; needs no GPU"""
    result = Result("Instructions for each result")
    architectures = args.architectures or ["sm_86", "sm_90"]
    for case in CASES:
        for dtype, element in TYPES.items():
            row: dict[str, object] = {"kernel": case.name, "dtype": dtype}
            for architecture in architectures:
                symbol = case.symbol.format(element)
                (kernel,) = (k for k in kernels(case.source, architecture) if symbol in k.name)
                row[architecture] = executed(kernel.code, case.trips, case.stores) / case.results
            result.rows.append({**row, "widest load": _widest(kernel, "LDG")})
        counts = [n for a in architectures for n in result.column(a, kernel=case.name)]
        result.target(case.name, max, counts, case.limit, at_most=True)
    result.notes.append(
        "For a thread whose window meets no padding. Pools count both sides of every branch; "
        "depthwise, at stride 1, counts the bias but no other step of the epilogue. "
        "Widths are in bits."
    )
    return result


def occupancy(args: argparse.Namespace) -> Result:
    """blocks of implicit_gemm that fit on a multiprocessor; needs no GPU"""
    result = Result("Blocks of implicit_gemm on a multiprocessor")
    rows: dict[tuple[str, ...], dict[str, object]] = {}
    architectures = args.architectures or ["sm_86", "sm_89", "sm_120"]
    spills = []
    for name in ("forward", "weight_grad"):
        for architecture in architectures:
            for kernel in kernels(f"conv/gemm/{name}.cu", architecture):
                tile = re.search(r"Tile<([\w ]+), (\w+), (\d+), \w+> ?>, (\d+)>", kernel.name)
                assert tile, kernel.name
                element, tensor_cores, columns, shared = tile.groups()
                variant = f"{'mma' if tensor_cores == 'true' else 'fma'} 128x{columns}"
                row = {"pass": name, "element": element, "tile": variant, "KiB": int(shared) >> 10}
                row["widest store"] = _widest(kernel, "STG")
                blocks = resident_blocks(architecture, GEMM_THREADS, kernel.registers, int(shared))
                rows.setdefault((name, element, variant), row)[architecture] = blocks
                spills.append(kernel.stack_bytes)
    result.rows = [rows[key] for key in sorted(rows)]
    for architecture in architectures:
        result.target(f"every tile, {architecture}", min, result.column(architecture), 2)
    result.target("bytes of stack, any tile", max, spills, 0, at_most=True)
    return result
