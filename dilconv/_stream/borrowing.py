"""Runs a model in eval mode, and leaves it as it was."""

import collections
import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

_CONTAINERS = (dict, list, set, collections.deque)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(contents)


def _modules(model: Callable[..., Any]) -> dict[str, torch.nn.Module]:
    """Those of a model, or of the model whose method this is."""
    owner = getattr(model, "__self__", model)
    return dict(owner.named_modules()) if isinstance(owner, torch.nn.Module) else {}


@contextlib.contextmanager
def borrowed(model: Callable[..., Any]) -> Iterator[None]:
    """Puts back each module's attributes and what its containers held, hooks and buffers too."""
    modules = list(_modules(model).values())
    containers: list[Any] = [vars(module) for module in modules]
    containers += [v for held in containers for v in held.values() if isinstance(v, _CONTAINERS)]
    before = [(container, copy.copy(container) if container else ()) for container in containers]
    scripted = [(m, m.training) for m in modules if isinstance(m, torch.jit.ScriptModule)]
    try:
        for module in modules:
            module.training = False
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield
    finally:
        for container, contents in before:
            if container or contents:
                _refill(container, contents)
        for module, training in scripted:
            module.training = training


@contextlib.contextmanager
def buffers_kept(model: Callable[..., Any]) -> Iterator[None]:
    """Undoes a real run's writes to the model's buffers."""
    buffers = [x for module in _modules(model).values() for x in module.buffers(recurse=False)]
    before = [buffer.detach().clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, value in zip(buffers, before, strict=True):
            if not torch.equal(buffer, value):
                buffer.data.copy_(value)


def watch_layers(model: Callable[..., Any], report: Callable[[str], None]) -> None:
    """Reports the innermost running layer whenever it changes. Use it on a borrowed model."""
    stack = ["the model"]

    def watch(module: torch.nn.Module, title: str) -> None:
        def enter(*_: object) -> None:
            stack.append(title)
            report(title)

        def leave(*_: object) -> None:
            stack.pop()
            report(stack[-1])

        module.register_forward_pre_hook(enter)
        module.register_forward_hook(leave)

    report(stack[0])
    for name, module in _modules(model).items():
        if not isinstance(module, torch.jit.ScriptModule):
            watch(module, f"{name or 'the model'} ({type(module).__name__})")
