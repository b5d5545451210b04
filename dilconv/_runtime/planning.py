"""Records of what the executor chose to run."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

from dilconv._runtime.library import native


@dataclasses.dataclass(frozen=True)
class Choice:
    """What runs for one problem, and why."""

    op: str
    problem: str
    algorithm: str
    variant: str = ""
    refusals: dict[str, str] = dataclasses.field(default_factory=dict)
    timings: dict[str, float] = dataclasses.field(default_factory=dict)  # the autotuner's seconds
    copied: list[str] = dataclasses.field(default_factory=list)  # arguments not read in place
    offers: list[Any] = dataclasses.field(default_factory=list)  # every plan, in a dry run
    layer: str = ""  # if a graph knows it
    reason: str = ""  # why the algorithm is "torch"


recordings: dict[object, list[Choice]] = {}
_lock = threading.Lock()


def record(choice: Choice) -> None:
    """Tells any open `recording` that `choice` is about to run."""
    for choices in list(recordings.values()):
        choices.append(choice)


@contextlib.contextmanager
def recording() -> Iterator[list[Choice]]:
    """Collects the choice of each kernel that runs, on any thread, since backward may use one."""
    token = object()
    with _lock:
        recordings[token] = []
        native.set_recording(True)
    try:
        yield recordings[token]
    finally:
        with _lock:
            del recordings[token]
            native.set_recording(bool(recordings))
