"""Chooses, remembers and runs native plans. It knows nothing of any one op.

An op's kernel goes:

    key = (everything about the call, conditions(device))
    choice = cache.get(key)      # on a miss: validate, choose(...), cache.put(key, choice)
    record(choice)
    if choice.plan is None: ...  # the op's own code over PyTorch's kernels
    else: run(choice.plan, device, addresses), writing into allocate(...)
"""

import contextlib
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import ModuleType
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import Tensor

import dilconv._cpu as _cpu
from dilconv._runtime import autotune as _autotune
from dilconv._runtime.options import options

VENDOR = "vendor"
_CPU = torch.device("cpu")
_HUGE_RESULT_BYTES = 4 << 20

Plan = Any  # a native library's Plan
Planner = Callable[[ModuleType, Any], list[Plan]]  # takes the library and its Settings
Value = TypeVar("Value")


@dataclasses.dataclass(frozen=True)
class Choice:
    """What runs for one problem, and why. `plan` is None for `vendor`."""

    op: str
    problem: str
    algorithm: str
    variant: str = ""
    refusals: dict[str, str] = dataclasses.field(default_factory=dict)
    timings: dict[str, float] = dataclasses.field(default_factory=dict)  # the autotuner's seconds
    plan: Plan | None = dataclasses.field(default=None, repr=False, compare=False)


class PlanCache(Generic[Value]):
    """A map that drops its oldest entry when full.

    Each step is one atomic dictionary operation, so threads may share it and a forked child
    inherits no held lock.
    """

    def __init__(self, capacity: int = 2048) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, Value] = OrderedDict()
        self.get: Callable[[Hashable], Value | None] = self._entries.get
        self.clear = self._entries.clear

    def put(self, key: Hashable, value: Value) -> None:
        self._entries[key] = value
        with contextlib.suppress(KeyError):  # another thread emptied it first
            while len(self._entries) > self._capacity:
                self._entries.popitem(last=False)

    def __len__(self) -> int:
        return len(self._entries)


def _allows_tf32() -> bool:
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def conditions(device: torch.device) -> Hashable:
    """Everything besides the problem that a choice depends on."""
    state = options._state
    if device == _CPU:
        return state, torch.get_num_threads(), state.autotune and _autotune.is_wanted(device)
    return state, _allows_tf32(), _autotune.is_wanted(device)


def offers(device: torch.device, planner: Planner, *, every_variant: bool = False) -> list[Plan]:
    """Every native algorithm's answer, refusals included. None answers where no library serves."""
    state = options._state
    library: ModuleType | None = None
    if device.type == "cpu":
        library = _cpu
        machine = {
            "threads": torch.get_num_threads(),
            "isa": state.isa,
            "dot_products": state.dot_products,
        }
    elif device.type == "cuda":
        from dilconv._runtime.cuda_library import library_for

        library = library_for(device)
        count = torch.cuda.get_device_properties(device).multi_processor_count
        machine = {"tf32": _allows_tf32(), "multiprocessors": count}
    if library is None:
        return []
    settings = library.Settings(every_variant=every_variant, winograd=state.winograd, **machine)
    return planner(library, settings)


def choose(
    op: str,
    problem: str,
    device: torch.device,
    planner: Planner | None,
    *,
    vendor: Literal["first", "last"] | None = None,
    forcible: bool = False,
    trial: Callable[[Plan | None], Tensor] | None = None,
) -> Choice:
    """Picks the forced algorithm, else the autotuner's winner, else `vendor` or the cheapest.

    planner: None when no native kernel takes this dtype.
    vendor: whether PyTorch's kernel comes before ours or only serves when ours cannot. By default
        it comes first on CUDA, where ours have no recorded win.
    forcible: whether `options.algorithm` applies.
    trial: computes a fresh result with a plan, or with `vendor` for None. Enables autotuning.
    """
    state = options._state
    forced = state.algorithm if forcible else None
    variant = state.variant if forced else None
    plans = offers(device, planner, every_variant=variant is not None) if planner else []
    refusals = {plan.algorithm: plan.refusal for plan in plans if plan.refusal}
    accepted = [plan for plan in plans if not plan.refusal and variant in (None, plan.variant)]
    candidates: dict[str, Plan | None] = {}  # best first
    vendor_first = vendor == "first" or (vendor is None and device.type != "cpu")
    if not state.vendor:
        refusals[VENDOR] = "options.vendor is False"
    elif vendor_first or not accepted or forced == VENDOR:
        candidates[VENDOR] = None
    for plan in sorted(accepted, key=lambda plan: plan.cost):
        candidates.setdefault(plan.algorithm, plan)
        refusals.pop(plan.algorithm, None)

    timings: dict[str, float] = {}
    if forced is not None:
        if forced not in candidates:
            known = ", ".join(sorted({*candidates, *refusals, VENDOR}))
            reason = refusals.get(forced, f"the algorithms for this dtype and device are {known}")
            raise RuntimeError(
                f"options.algorithm is {forced!r}, which cannot run {op} on {problem}: {reason}"
            )
        name = forced
    elif not candidates:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in refusals.items())
        raise RuntimeError(f"no native kernel runs {op} on {problem} on {device} ({reasons})")
    elif trial and len(candidates) > 1 and _autotune.is_wanted(device) and may_remember(device):
        timings, dropped = _autotune.race(f"{op} on {problem}", device, candidates, trial)
        refusals.update(dropped)
        name = min(timings, key=timings.__getitem__)
    else:
        name = next(iter(candidates))
    plan = candidates[name]
    return Choice(op, problem, name, plan.variant if plan else "", refusals, timings, plan)


def may_remember(device: torch.device) -> bool:
    """False during graph capture, when rules stand in for an autotuner that cannot run."""
    return device.type != "cuda" or not torch.cuda.is_current_stream_capturing()


def allocate(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """An uninitialised result. Call it as `_planning.allocate`, so that tests can poison it."""
    result = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if result.nbytes >= _HUGE_RESULT_BYTES and result.is_cpu:
        _cpu.prefer_huge_pages(result.data_ptr(), result.nbytes)
    return result


def run(plan: Plan, device: torch.device, addresses: tuple[int, ...]) -> None:
    """Runs a plan: to its end on CPU, on the current stream on CUDA. A null address is 0."""
    if device == _CPU:
        plan.run(addresses)
        return
    with torch.cuda.device(device):
        # The caching allocator reuses the block only for later work on this same stream.
        workspace = torch.empty(plan.workspace, dtype=torch.uint8, device=device)
        plan.run(addresses, workspace.data_ptr(), torch.cuda.current_stream().cuda_stream)


_recordings: dict[object, list[Choice]] = {}


def record(choice: Choice) -> None:
    """Tells any open `recording` that `choice` is about to run."""
    if _recordings:
        for choices in list(_recordings.values()):
            choices.append(choice)


@contextlib.contextmanager
def recording() -> Iterator[list[Choice]]:
    """Collects the choice of each kernel that runs, on any thread, since backward may use one."""
    token = object()
    _recordings[token] = []
    try:
        yield _recordings[token]
    finally:
        del _recordings[token]
