"""Switches a model's layers between torch's classes and ours.

Only a layer's class changes. It stays the same object, so parameters, ties, hooks, mode and
`state_dict` keys are kept without being copied.
"""

import functools
import warnings
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize

from dilconv import nn
from dilconv._ops.arguments import is_sequence, per_axis
from dilconv._rewrite.onnx import torch_pools_it

Model = TypeVar("Model", bound=torch.nn.Module)

_OURS: dict[type, type] = {
    getattr(torch.nn, name): ours
    for name, ours in vars(nn).items()
    if isinstance(ours, type) and hasattr(torch.nn, name)
}
_STOCK = {ours: stock for stock, ours in _OURS.items()}
_LAYER_PACKAGES = ("torch.nn.modules.", "dilconv.")
_AVERAGE_POOLS = (torch.nn.AvgPool1d, torch.nn.AvgPool2d, torch.nn.AvgPool3d)
FUSED_LAYERS = (nn.ConvBiasActivation1d, nn.ConvBiasActivation2d, nn.ConvBiasActivation3d)


def stock_class(layer: torch.nn.Module) -> type | None:
    """The torch layer that this is a kind of, if we have a counterpart."""
    return next((base for base in type(layer).__mro__ if base in _OURS), None)


def is_converted(layer: torch.nn.Module) -> bool:
    return isinstance(layer, tuple(_STOCK))


def own_method(layer: torch.nn.Module) -> str | None:
    """The name of a method by which the layer computes something other than its base does."""
    for name in ("forward", "_conv_forward"):
        owner = next((base for base in type(layer).__mro__ if name in vars(base)), None)
        if name in vars(layer) or (owner and not owner.__module__.startswith(_LAYER_PACKAGES)):
            return name
    return None


def _blank_converted(subclass: type) -> Any:
    """Saved models name this function."""
    return object.__new__(_converted_class(subclass))


@functools.cache
def _converted_class(cls: type) -> type:
    if cls in _OURS:
        return _OURS[cls]
    # Someone's subclass keeps its methods, and finds ours between itself and torch's layer.
    ours = next(_OURS[base] for base in cls.__mro__ if base in _OURS)
    namespace: dict[str, Any] = {
        "_stock_class": cls,
        "__reduce_ex__": lambda self, _: (_blank_converted, (cls,), self.__getstate__()),
    }
    if getattr(cls, "cls_to_become", None) in _OURS:  # a lazy layer, after its first call
        namespace["cls_to_become"] = ours
    return type(cls.__name__, (cls, ours), namespace)


def _set_class(layer: torch.nn.Module, cls: type) -> None:
    if parametrize.is_parametrized(layer):
        # Its properties live on a generated subclass, which deep copies of the layer share.
        cls = type(f"Parametrized{cls.__name__}", (cls,), dict(vars(type(layer))))
    layer.__class__ = cls


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _is_dilated(layer: torch.nn.Module) -> bool:
    dilation: Any = getattr(layer, "dilation", 1)
    return any(d > 1 for d in (dilation if is_sequence(dilation) else [dilation]))


def convert(model: Model, *, only_dilated: bool = False) -> Model:
    """Makes the model's convolutions and pools run on dilconv's kernels, in place.

    A subclass with its own `forward` is left alone; `explain` lists those. With `only_dilated`,
    so is every layer whose dilation is 1.
    """
    check_model(model)
    for layer in model.modules():
        if stock_class(layer) is None or is_converted(layer) or own_method(layer):
            continue
        if only_dilated and not _is_dilated(layer):
            continue
        _set_class(layer, _converted_class(parametrize.type_before_parametrizations(layer)))
        if isinstance(layer, _AVERAGE_POOLS):
            vars(layer)["dilation"] = 1
    return model


class _InexpressibleError(Exception):
    """Torch's layer cannot do what this one does."""


def _stock_conv_attributes(layer: Any) -> dict[str, Any]:
    descriptor = layer.descriptor
    if descriptor.transposed:
        return {}
    named = layer.padding.lower() if isinstance(layer.padding, str) else None
    if (named == "same" and max(descriptor.strides) > 1) or named == "causal":
        raise _InexpressibleError(f"padding {named!r} with stride {descriptor.strides}")
    # What is left does not depend on the input's size.
    pads = descriptor.pads([1 << 30] * descriptor.ndims, layer.weight.shape[2:])
    if not named and any(lo != hi for lo, hi in pads):
        raise _InexpressibleError(f"uneven padding {layer.padding}")
    return {
        "padding": named or tuple(lo for lo, _ in pads),
        "_reversed_padding_repeated_twice": [side for pair in reversed(pads) for side in pair],
    }


def _check_stock_pool(layer: Any) -> None:
    if isinstance(layer, _AVERAGE_POOLS) and _is_dilated(layer):
        raise _InexpressibleError(f"an average with dilation {layer.dilations}")
    rank = len(layer.dilations)
    padding, kernel = (per_axis(n, getattr(layer, n), rank) for n in ("padding", "kernel_size"))
    if not torch_pools_it(kernel, padding):
        raise _InexpressibleError(f"padding {layer.padding}, over half its kernel")


def _revert_layer(layer: Any) -> None:
    if isinstance(layer, FUSED_LAYERS):
        raise _InexpressibleError("a fused convolution")
    cls = parametrize.type_before_parametrizations(layer)
    stock = _STOCK.get(cls) or vars(cls).get("_stock_class")
    if stock is None:
        raise _InexpressibleError(f"{cls.__name__}, a subclass of a dilconv layer")
    if isinstance(layer, torch.nn.modules.conv._ConvNd):
        vars(layer).update(_stock_conv_attributes(layer))
    else:
        _check_stock_pool(layer)
    if isinstance(layer, _AVERAGE_POOLS):
        vars(layer).pop("dilation", None)
    _set_class(layer, stock)


def revert(model: Model) -> Model:
    """Turns dilconv's layers back into torch's, in place, for tools that match exact types.

    A layer that torch cannot express is left as it is, with a warning.
    """
    check_model(model)
    for name, layer in model.named_modules():
        if is_converted(layer) or isinstance(layer, FUSED_LAYERS):
            try:
                _revert_layer(layer)
            except _InexpressibleError as error:
                what = f"layer {name!r}" if name else "the layer"
                message = f"revert leaves {what} as it is: torch has no layer for {error}"
                warnings.warn(message, stacklevel=2)
    return model
