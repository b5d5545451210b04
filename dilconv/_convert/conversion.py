"""Switches a model's layers between torch's classes and ours.

Only a layer's class changes. It stays the same object, so parameters, ties, hooks, mode and
`state_dict` keys are kept without being copied.
"""

import functools
import types
import warnings
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils import parametrize

from dilconv import nn
from dilconv._convert import redirect
from dilconv._convert.onnx import torch_pools_it
from dilconv._ops.arguments import is_sequence, per_axis
from dilconv._ops.descriptor import applied
from dilconv._runtime import private
from dilconv._runtime.torch_layers import (
    AVERAGE_POOLS,
    STOCK_CLASSES,
    is_converted,
    obstacle,
    own_names,
)

Model = TypeVar("Model", bound=torch.nn.Module)

_OURS: dict[type, type] = {stock: getattr(nn, stock.__name__) for stock in STOCK_CLASSES}
_STOCK = {ours: stock for stock, ours in _OURS.items()}
FUSED_LAYERS = (nn.ConvBiasActivation1d, nn.ConvBiasActivation2d, nn.ConvBiasActivation3d)


def _blank_converted(subclass: type) -> Any:
    """Saved models name this function."""
    return object.__new__(_converted_class(subclass))


def _padded_as_torch_does(layer: Any, input: Tensor, weight: Tensor) -> tuple[Tensor, Any]:
    """A subclass may pad unevenly by rewriting the private list that torch reads."""
    if layer.padding_mode == "zeros":
        return input, layer.padding
    sides = private.padding_sides(layer)
    added = [max(side, 0) for side in sides] + [0] * (2 * layer._ndims)
    pairs = [(added[2 * axis], added[2 * axis + 1]) for axis in range(layer._ndims)]
    return F.pad(input, sides, layer.padding_mode), applied(tuple(pairs[::-1]))


@functools.cache
def _converted_class(cls: type) -> type:
    if cls in _OURS:
        return _OURS[cls]
    # Someone's subclass keeps its methods, and finds ours between itself and torch's layer.
    ours = next(_OURS[base] for base in cls.__mro__ if base in _OURS)
    namespace: dict[str, Any] = {
        "__module__": __name__,
        "_stock_class": cls,
        "_padded": _padded_as_torch_does,
        "__reduce_ex__": lambda self, _: (_blank_converted, (cls,), self.__getstate__()),
    }
    if redirect.is_needed(cls):
        namespace["forward"] = redirect.forward_of(cls)
    later = getattr(cls, "cls_to_become", None)  # a lazy layer, after its first call
    if later is not None and issubclass(later, STOCK_CLASSES):
        namespace["cls_to_become"] = _converted_class(later)
    return types.new_class(cls.__name__, (cls, ours), exec_body=lambda ns: ns.update(namespace))


def set_class(layer: torch.nn.Module, cls: type) -> None:
    """A parametrized layer's properties live on a generated subclass, which it gets anew.

    Deep copies share that subclass, so removing one's parametrization would break the others.
    """
    layer.__class__ = cls
    if parametrize.is_parametrized(layer):
        parametrize._inject_new_class(layer)
        for name in layer.parametrizations:  # type: ignore[union-attr]
            parametrize._inject_property(layer, name)


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _is_dilated(layer: torch.nn.Module) -> bool:
    dilation: Any = getattr(layer, "dilation", 1)
    return any(d > 1 for d in (dilation if is_sequence(dilation) else [dilation]))


def convert(model: Model, *, only_dilated: bool = False) -> Model:
    """Makes the model's convolutions and pools run on dilconv's kernels, in place.

    A subclass keeps its own code, and the convolutions and pools which that code runs are ours.
    With `only_dilated`, a layer whose dilation is 1 is left alone. `explain` lists what is left.
    """
    check_model(model)
    classes = {
        layer: _converted_class(parametrize.type_before_parametrizations(layer))
        for layer in model.modules()
        if isinstance(layer, STOCK_CLASSES)
        and not is_converted(layer)
        and (_is_dilated(layer) or not only_dilated)
        and obstacle(layer) is None
    }
    for layer, cls in classes.items():
        set_class(layer, cls)
        if isinstance(layer, AVERAGE_POOLS):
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


def _has_our_padding(layer: Any) -> bool:
    """For a subclass. If it has code of its own, its `padding` may mean anything."""
    if own_names(layer) & {"forward", "_conv_forward"}:
        return False
    if isinstance(layer.padding, str):
        return layer.padding != "valid"
    return is_sequence(layer.padding) and any(map(is_sequence, layer.padding))


def _check_stock_pool(layer: Any, is_subclass: bool) -> None:
    if isinstance(layer, AVERAGE_POOLS) and _is_dilated(layer):
        raise _InexpressibleError(f"an average with dilation {layer.dilations}")
    if is_subclass:  # torch ran it, with this padding, before it was converted
        return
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
    if not isinstance(layer, _ConvNd):
        _check_stock_pool(layer, is_subclass=cls not in _STOCK)
    elif cls in _STOCK or _has_our_padding(layer):
        vars(layer).update(_stock_conv_attributes(layer))
    if isinstance(layer, AVERAGE_POOLS):
        vars(layer).pop("dilation", None)
    set_class(layer, stock)


def revert(model: Model) -> Model:
    """Turns dilconv's layers back into torch's, in place, for tools that match exact types.

    A layer that torch cannot express is left as it is, with a warning.
    """
    check_model(model)
    for name, layer in model.named_modules():
        if type(vars(layer).get("forward")).__module__.startswith("dilconv."):  # from `fuse`
            own = getattr(vars(layer).pop("forward"), "_own", None)
            vars(layer).update({"forward": own} if own else {})
        if is_converted(layer) or isinstance(layer, FUSED_LAYERS):
            try:
                _revert_layer(layer)
            except _InexpressibleError as error:
                what = f"layer {name!r}" if name else "the layer"
                message = f"revert leaves {what} as it is: torch has no layer for {error}"
                warnings.warn(message, stacklevel=2)
    return model
