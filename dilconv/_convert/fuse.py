"""`fuse`: a copy of a model for inference, whose `forward` Dynamo captures for the engine."""

import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from dilconv._convert import conversion, folded_weights
from dilconv._convert.copying import independent_copy
from dilconv._runtime import planning, private

_DYNAMO_SETTINGS = {
    "recompile_limit": 16,  # between graph breaks, all modules of a class share one function
    "skip_nnmodule_hook_guards": False,
    "specialize_float": True,
    "suppress_errors": True,  # the model then runs as Python, and raises its own errors
}
_serial_numbers = itertools.count()


def _enter(module: nn.Module, own: Any, args: Any, kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs) if own is None else own(*args, **kwargs)


class Captured:
    """Stands in for `module.forward`, or for `own` if the module had one of its own.

    Pickles name this class.
    """

    def __init__(self, module: nn.Module, own: Callable[..., Any] | None = None) -> None:
        self._module, self._own = module, own
        self._compiled: Callable[..., Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Captured, (self._module, self._own)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._own or MethodType(type(self._module).forward, self._module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads it."""
        return self.__wrapped__.__code__

    def _compile(self) -> Callable[..., Any]:
        """Dynamo keeps graphs, and the sizes that it has seen, by a function's code and name."""
        from dilconv._compile.backend import for_fuse  # which imports torch's tracers

        code = _enter.__code__.replace(co_name=f"fused_{next(_serial_numbers)}")
        return torch.compile(FunctionType(code, globals()), backend=for_fuse)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return _enter(self._module, self._own, args, kwargs)
        # A shallow copy of the module shares this object, and only the call tells the two apart.
        caller: Any = sys._getframe(1).f_locals.get("self")
        is_holder = isinstance(caller, nn.Module) and vars(caller).get("forward") is self
        module = caller if is_holder else self._module
        if module is not self._module or _is_observed():
            return _enter(module, self._own, args, kwargs)
        self._compiled = self._compiled or self._compile()
        with private.dynamo_config.patch(_DYNAMO_SETTINGS):
            try:
                return self._compiled(self._module, self._own, args, kwargs)
            except Exception:  # the call's own fault, for which later ones should not pay
                private.try_again(inspect.unwrap(self._compiled).__code__)
                raise


private.hide_from_dynamo(Captured.__call__)


def _is_observed() -> bool:
    """Whether a tracer, transform or global hook wants to see each op. `explain` does not."""
    return (
        torch.jit.is_tracing()
        or private.is_fx_tracing()
        or private.are_transforms_active()
        or private.dispatch_mode_count() > len(planning.recordings)
        or private.has_global_hooks()
    )


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """The children that other methods than `forward`, or the user, may call by themselves."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _parts(child)
        elif any(isinstance(m, nn.modules.conv._ConvNd) for m in [*child.modules()][1:]):
            yield child


def _fuse_module(original: nn.Module) -> nn.Module:
    for name, parameter in original.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"parameter {name!r} is uninitialised: run the model once before fuse")
    model = conversion.convert(independent_copy(original))
    model.eval()  # an override of train need not return the model
    for parameter in model.parameters():
        parameter.requires_grad_(False)
    if isinstance(model, torch.jit.ScriptModule) or isinstance(model.forward, Captured):
        return model
    for module in [model, *([] if type(model) is nn.Sequential else _parts(model))]:
        if not isinstance(module, torch.jit.ScriptModule) and not isinstance(
            module.forward, Captured
        ):
            module.forward = Captured(module, vars(module).get("forward"))
    model.register_load_state_dict_pre_hook(folded_weights.unfold)
    return model


def fuse(model: Any) -> Any:
    """An independent copy of the model, in eval mode, that runs as native steps.

    Its first call captures a graph, and needs no compiler. It keeps the model's class, hooks and
    `state_dict` keys, and follows any later change to its weights.

    Given a `torch.export.ExportedProgram`, it returns one, with the weights as constants.
    """
    if isinstance(model, torch.export.ExportedProgram):
        from dilconv._compile.program import fuse_program  # which imports torch's tracers

        return fuse_program(model)
    conversion.check_model(model)
    return _fuse_module(model)
