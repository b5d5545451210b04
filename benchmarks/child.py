"""Runs measurements in another process: one that may crash, or needs its own environment."""

import multiprocessing
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar
from unittest import mock

import torch

Value = TypeVar("Value")


class Child:
    """One process at a time, started on demand and again after a crash."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = environment or {}
        self._pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown()
        self._pool = None

    def call(self, function: Callable[..., Value], *arguments: Any) -> Value:
        """Raises BrokenProcessPool if the process dies."""
        self._pool = self._pool or ProcessPoolExecutor(
            1,
            multiprocessing.get_context("spawn"),
            torch.set_num_threads,
            (torch.get_num_threads(),),
        )
        with mock.patch.dict(os.environ, self._environment):
            future = self._pool.submit(function, *arguments)
        try:
            return future.result()
        except BrokenProcessPool:
            self.__exit__()
            raise

    def call_or_retry(self, function: Callable[..., Value], *arguments: Any) -> Value:
        """Tries twice, since a first crash may come of damage that an earlier call did."""
        try:
            return self.call(function, *arguments)
        except BrokenProcessPool:
            return self.call(function, *arguments)


def in_fresh_process(function: Callable[..., Value], *arguments: Any) -> Value:
    with Child() as child:
        return child.call(function, *arguments)
