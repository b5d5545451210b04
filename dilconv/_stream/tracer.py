"""Records one run of a model on signals that have a shape and no data.

torch.export cannot serve. With a free length it fails on models that work out their padding in
tensors or in NumPy, as codecs do, and it keeps only one side of `if length % hop: pad`.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dilconv._runtime import private
from dilconv._stream import layers, spectra, spellings
from dilconv._stream.borrowing import borrowed, watch_layers
from dilconv._stream.branches import Watcher
from dilconv._stream.formulas import plain
from dilconv._stream.graph import Cut, Edge, Graph, Origin, Result, defaults_of, refusal
from dilconv._stream.steps import CELLS

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd

# Composite ops that say more whole than in pieces.
_KEPT_WHOLE = {
    *("linear", "matmul", "einsum", "bilinear", "cdist", "one_hot", "pad"),
    *("batch_norm", "layer_norm", "group_norm", "instance_norm", "rms_norm"),
    *("max_pool1d", "avg_pool1d", "scaled_dot_product_attention", "stft", "istft"),
}
_READ_ONLY_SHAPES = {
    *("zeros_like", "ones_like", "full_like", "empty_like"),
    *("new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided"),
}

# These treat the ends of a constant apart, as in the envelope of a home-made inverse STFT.
_WINDOWED = {"convolution", "col2im"}


class Limits(NamedTuple):
    """A run that passes one of these grows faster than its input."""

    tensors: float = math.inf
    elements: float = math.inf


class Trace(NamedTuple):
    outputs: list[Any]  # an Edge stands for each tensor
    structure: Any
    tensors: int
    largest: int  # elements in a signal
    sizes: set[int]  # of every axis of every tensor
    cuts: dict[Cut, int]
    calls: collections.Counter[tuple[str, str]]


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> _Layout:
        return _Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


class _Placeholder(Tensor):
    """Looks like a CPU tensor. Code that reaches for its data fails, and bakes nothing in."""

    __torch_function__ = private.no_torch_function
    pairs: Tensor | None = None  # the real tensor that is recorded for a complex signal

    @staticmethod
    def __new__(cls, layout: _Layout) -> _Placeholder:
        return private.wrapper_subclass(
            cls,
            layout.shape,
            strides=layout.strides,
            dtype=layout.dtype,
            device=torch.device("cpu"),
        )

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{op} was given a tensor that dilconv.stream made to trace a model")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"placeholder{tuple(self.shape)}"


@dataclasses.dataclass(eq=False)
class _Slot:
    """What a tensor holds now. A view is taken again once its base has been written to."""

    tensor: Tensor
    edge: Edge | None = None  # None: a constant
    fresh: bool = False  # made during this run
    base: _Slot | None = None
    view: Callable[[Edge], Edge] | None = None
    seen: Edge | None = None

    def current(self) -> Edge | None:
        if self.base and self.view and (latest := self.base.current()) is not self.seen:
            self.edge, self.seen = latest and self.view(latest), latest
        return self.edge


def _map(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {name: _map(kind, function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map(kind, function, item) for item in value]
    return value


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _map(Tensor, found.append, value)
    return found


@functools.cache
def _is_composite(op: Any) -> bool:
    return op.overloadpacket.__name__ not in _KEPT_WHOLE and (
        private.has_kernel(op.name(), _COMPOSITE)
    )


def _on_meta(op: Any, arguments: dict[str, Any]) -> Any:
    def meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    arguments = _map(Tensor, meta, arguments)
    if "device" in defaults_of(op):
        arguments["device"] = torch.device("meta")
    return op(**arguments)


def _pairs(tensor: Tensor) -> Tensor | None:
    return tensor.pairs if isinstance(tensor, _Placeholder) else None


def _packed(pairs: Tensor) -> Tensor:
    strides = tuple(max(stride // 2, min(stride, 1)) for stride in pairs.stride()[:-1])
    whole = _Placeholder(_Layout(tuple(pairs.shape[:-1]), strides, pairs.dtype.to_complex()))
    whole.pairs = pairs
    return whole


def _is_complex(name: str, arguments: dict[str, Any]) -> bool:
    """Whether a call takes or gives something complex."""
    return (
        name in ("complex", "polar", "view_as_complex", "_fft_r2c", "stft")
        or any(x.is_complex() for x in _tensors(arguments))
        or any(
            isinstance(x, complex) or (isinstance(x, torch.dtype) and x.is_complex)
            for x in arguments.values()
        )
    )


class _Recorder(private.TorchDispatchMode):  # type: ignore[name-defined]
    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self.graph = Graph()
        self.limits = limits
        self.slots: dict[int, _Slot] = {}
        self.largest = 1
        self.undo: list[tuple[Tensor, Tensor]] = []
        self.readers: dict[int, list[Edge]] = {}  # by storage
        self.layouts: dict[str, Any] = {}  # layers repeat, and meta kernels are slow

    def slot(self, tensor: Tensor) -> _Slot:
        if id(tensor) not in self.slots:
            self.slots[id(tensor)] = _Slot(tensor)
        return self.slots[id(tensor)]

    def edge(self, tensor: Tensor) -> Edge:
        """Each use gets its own: another length may resize the tensor for just one of them."""
        edge = dataclasses.replace(self.slot(tensor).current() or self.graph.constant(tensor))
        if edge.value is not None and edge.value.layout == torch.strided:
            self.readers.setdefault(edge.value.untyped_storage().data_ptr(), []).append(edge)
        return edge

    def output(self, tensor: Tensor) -> Edge:
        pairs = _pairs(tensor)
        if pairs is None:
            return self.edge(tensor)
        return self.edge(self.form("complex", {"self": pairs}, pairs.shape, pairs.dtype))

    def placeholder(self, layout: _Layout, edge: Edge) -> Tensor:
        tensor = _Placeholder(layout)
        self.slots[id(tensor)] = _Slot(tensor, edge, fresh=True)
        if edge.node.origin == Origin.SIGNAL:
            self.largest = max(self.largest, tensor.numel())
        return tensor

    def form(
        self, name: str, arguments: dict[str, Any], shape: Sequence[int], dtype: torch.dtype
    ) -> Tensor:
        with private.without_dispatch():
            layout = _Layout.of(torch.empty(tuple(shape), dtype=dtype, device="meta"))
            recorded = _map(Tensor, self.edge, arguments)
        (edge,) = self.graph.add(name, recorded, [Result(layout.shape, dtype)], Origin.SIGNAL)
        return self.placeholder(layout, edge)

    def origin(self, tensor: Tensor) -> Origin:
        if _pairs(tensor) is not None:
            return Origin.SIGNAL
        edge = self.slots[id(tensor)].current() if id(tensor) in self.slots else None
        return edge.node.origin if edge else Origin.CONSTANT

    def refuse(self, name: str, why: str) -> Exception:
        return refusal(self.graph.layer, name, why)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if len(self.slots) > self.limits.tensors:
            raise self.refuse(
                name,
                "runs more often on a longer input, as in a recurrent loop. Use nn.GRU or nn.LSTM",
            )
        arguments = dict(zip(defaults_of(op), args, strict=False), **kwargs or {})
        origin = max(map(self.origin, _tensors(arguments)), default=Origin.CONSTANT)
        if origin == Origin.CONSTANT and name in _WINDOWED:
            key, origin = next(iter(arguments)), Origin.COUNT
            arguments[key] = self._followed(arguments[key])
        if origin and name == "_pack_padded_sequence":
            raise self.refuse(name, "packs sequences. Give the layer a plain tensor")
        with self:
            if origin == Origin.SIGNAL and name in CELLS:
                if (results := layers.recurrent(name, arguments, self.form)) is None:
                    raise self.refuse(name, "takes packed sequences. Give it a plain tensor")
                return results
            if origin == Origin.SETTING:
                norm = spellings.norm_in_arithmetic(name, {**defaults_of(op), **arguments})
                if norm is not None:
                    return norm
            if _is_composite(op):
                return private.call_kernel(op, _COMPOSITE, *args, **kwargs or {})
            result = layers.noise(name, arguments, self.form)
            if result is None and origin:
                result = spellings.in_simpler_ops(op, name, arguments)
            if result is not None:
                return result
        is_filled = name in ("ones_like", "full_like", "new_ones", "new_full", "new_empty_strided")
        if origin == Origin.SIGNAL and _is_complex(name, arguments) and not is_filled:
            return self._complex(op, name, arguments)
        if name in _READ_ONLY_SHAPES:
            like = args[0]
            arguments["self"] = torch.empty((), dtype=like.dtype).expand(like.shape)
            origin = Origin.CONSTANT
        elif name == "arange":
            origin = Origin.COUNT
        elif torch.Tag.nondeterministic_seeded in op.tags:
            origin = Origin.SIGNAL
        if private.schema_of(op).is_mutable:
            return self._write(op, name, arguments, origin)
        return self._call(op, name, arguments, origin)

    def _followed(self, constant: Tensor) -> Tensor:
        """A copy, from which on ops are recorded as well as computed."""
        copy = constant.clone()
        result = Result(tuple(copy.shape), copy.dtype, copy)
        (edge,) = self.graph.add("reshape", {"self": self.edge(constant)}, [result], Origin.COUNT)
        self.slots[id(copy)] = _Slot(copy, edge, fresh=True)
        return copy

    def _complex(self, op: Any, name: str, arguments: dict[str, Any]) -> Any:
        """A call with a complex signal among its arguments or results."""

        def unpacked(x: Tensor) -> Any:
            if not x.is_complex():
                return x
            pairs = _pairs(x)
            return spectra.Complex(torch.view_as_real(x.resolve_conj()) if pairs is None else pairs)

        target = arguments.get("self")
        if private.schema_of(op).is_mutable:
            if not isinstance(target, Tensor) or (target.is_complex() and _pairs(target) is None):
                raise self.refuse(name, "writes to a complex constant. Make that with zeros_like")
            with self:
                result = spellings.out_of_place(name, arguments)
                if result is None or torch.Tag.inplace_view in op.tags:
                    raise self.refuse(name, "writes to a complex argument. Use its other form")
                parts = [unpacked(x) for x in (target, result)]
                torch.ops.aten.copy_(*(x.pairs if target.is_complex() else x for x in parts))
            return target
        like = None if name in spectra.TRANSFORMS else self._layouts(op, name, arguments)
        with self:
            result = spectra.in_real_ops(op, name, _map(Tensor, unpacked, arguments), self.form)
        if result is None:
            raise self.refuse(name, "does not stream on complex signals. Use their real parts")
        real = result.pairs if isinstance(result, spectra.Complex) else result
        if like is not None and isinstance(real, _Placeholder) and not op.is_view:
            # With the strides that torch gives it, which decide what may be viewed how.
            layout = _Layout.of(torch.view_as_real(like) if like.is_complex() else like)
            converted: Tensor = real
            if real.dtype != layout.dtype:
                with self:
                    converted = real.to(layout.dtype)
            real = self.placeholder(layout, self.edge(converted))
        return _packed(real) if isinstance(result, spectra.Complex) else real

    def _layouts(self, op: Any, name: str, arguments: dict[str, Any]) -> Any:
        if torch.Tag.data_dependent_output in op.tags:
            raise self.refuse(name, "takes a value of the input into Python")
        key = repr((op, _map(Tensor, _Layout.of, arguments)))
        if key not in self.layouts:
            try:
                self.layouts[key] = _on_meta(op, arguments)
            except NotImplementedError as error:
                raise self.refuse(name, "has a result whose shape needs the data") from error
        return self.layouts[key]

    def _record(
        self, op: Any, arguments: dict[str, Any], like: Sequence[Tensor], origin: Origin
    ) -> list[Edge]:
        """`like` has the results' shapes, and below SETTING their values too."""
        values: Sequence[Tensor | None] = [None] * len(like) if origin == Origin.SIGNAL else like
        if origin == Origin.SETTING:
            values = _tensors(op(**_map(Edge, lambda edge: edge.value, arguments)))
        results = [Result(tuple(t.shape), t.dtype, v) for t, v in zip(like, values, strict=True)]
        return self.graph.call(op, arguments, results, origin)

    def _call(self, op: Any, name: str, arguments: dict[str, Any], origin: Origin) -> Any:
        broadcasts = (
            torch.Tag.pointwise in op.tags and torch.Tag.data_dependent_output not in op.tags
        )
        if origin >= Origin.SETTING or (origin and broadcasts):
            like = self._layouts(op, name, arguments)
            size = max((tensor.numel() for tensor in _tensors(like)), default=0)
        else:
            size = 0 if op.is_view else math.prod(arguments.get("size", ()))
        if origin != Origin.SIGNAL and size > self.limits.elements:
            raise self.refuse(name, "relates every moment to every other, as attention does")
        if origin < Origin.SETTING:
            like = op(**arguments)
            if "empty" in name:
                like.zero_()

        results = _tensors(like)
        recorded = _map(Tensor, self.edge, arguments) if origin else {}
        edges = self._record(op, recorded, results, origin) if origin and results else []
        if origin >= Origin.SETTING:
            results = [
                self.placeholder(_Layout.of(t), e) for t, e in zip(results, edges, strict=True)
            ]
        else:
            for tensor, edge in itertools.zip_longest(results, edges):
                if id(tensor) not in self.slots or name == "lift_fresh":
                    self.slots[id(tensor)] = _Slot(tensor, edge, fresh=True)
        if op.is_view:
            for index in range(len(results)):
                self._link(op, arguments, results, index)
        if origin < Origin.SETTING:
            return like
        return results[0] if isinstance(like, Tensor) else type(like)(results)

    def _link(self, op: Any, arguments: dict[str, Any], views: list[Tensor], index: int) -> None:
        key, base = next(iter(arguments.items()))
        if base is views[index]:
            return

        def view(edge: Edge) -> Edge:
            origin = max(edge.node.origin, Origin.SETTING)
            return self._record(op, {**arguments, key: dataclasses.replace(edge)}, views, origin)[
                index
            ]

        slot = self.slot(views[index])
        slot.base, slot.view = self.slot(base), view
        slot.seen, slot.fresh = slot.base.current(), slot.base.fresh

    def _write(self, op: Any, name: str, arguments: dict[str, Any], origin: Origin) -> Any:
        """An in-place op. Only constants are really written."""
        target = arguments.get("out", next(iter(arguments.values())))
        slot = self.slot(target) if isinstance(target, Tensor) else None
        if slot is None or (origin and "out" in arguments):
            raise self.refuse(name, "writes to its arguments")
        edge = result = None
        if origin:
            with self:
                result = spellings.out_of_place(name, arguments)
            if result is None:
                raise self.refuse(name, "writes to its argument")
            edge = self.slot(result).current() or self.graph.constant(result)
            if edge.node.origin < origin:  # what is overwritten has no data, whatever it now holds
                given = [Result(edge.shape, edge.dtype, edge.value)]
                (edge,) = self.graph.add("reshape", {"self": edge}, given, origin)
        if torch.Tag.inplace_view in op.tags and result is not None:
            with private.without_dispatch():
                target.as_strided_(result.shape, result.stride(), 0)
            self.slots[id(target)] = dataclasses.replace(self.slot(result), tensor=target)
            self.slots[id(slot)] = slot
        elif origin >= Origin.SETTING:
            assert edge is not None
            self._assign(slot, edge)
        else:
            for reader in self.readers.pop(target.untyped_storage().data_ptr(), []):
                reader.value = reader.value.clone() if reader.value is not None else None
            if not slot.fresh:
                self.undo.append((target, target.clone()))
            op(**arguments)
            slot.edge = edge
            while slot.base:
                slot.base.edge = slot.seen = None
                slot = slot.base
        return target

    def _assign(self, slot: _Slot, edge: Edge) -> None:
        if slot.base and slot.view:
            whole = self.edge(slot.base.tensor)
            arguments = {"self": whole, "part": slot.view(whole), "new": dataclasses.replace(edge)}
            result = Result(whole.shape, whole.dtype)
            (slot.seen,) = self.graph.add("assignment", arguments, [result], Origin.SIGNAL)
            self._assign(slot.base, slot.seen)
        slot.edge = edge


def trace(
    model: Callable[..., Any],
    examples: Sequence[Any],
    axes: Sequence[int | None],
    lengths: Sequence[int],
    limits: Limits,
    watcher: Watcher | None = None,
) -> Trace:
    """Runs `model` with the examples that have a time axis brought to `lengths`."""
    recorder = _Recorder(limits)
    inputs, remaining = list(examples), iter(lengths)
    for position, (example, axis) in enumerate(zip(examples, axes, strict=True)):
        if isinstance(example, Tensor):
            shape = [next(remaining) if i == axis else n for i, n in enumerate(example.shape)]
            is_packed = axis is not None and example.is_complex()
            like = torch.empty(shape, dtype=example.dtype, device="meta")
            layout = _Layout.of(torch.view_as_real(like) if is_packed else like)
            value, origin = (example, Origin.SETTING) if axis is None else (None, Origin.SIGNAL)
            result = Result(layout.shape, layout.dtype, value)
            (edge,) = recorder.graph.add("input", {"position": position}, [result], origin)
            tensor = recorder.placeholder(layout, edge)
            inputs[position] = _packed(tensor) if is_packed else tensor
    if watcher:
        watcher.layer = lambda: recorder.graph.layer
        watcher.is_signal = lambda x: recorder.origin(x) >= Origin.SETTING
    watching = watcher.watching() if watcher else contextlib.nullcontext()
    with borrowed(model), torch.jit.optimized_execution(False):
        watch_layers(model, functools.partial(setattr, recorder.graph, "layer"))
        try:
            # Below autograd, composite ops arrive whole.
            with private.below_views(), recorder, watching:
                leaves, structure = private.pytree.tree_flatten(model(*inputs))
            leaves = [plain(leaf) for leaf in leaves]
            for leaf in leaves:
                if not isinstance(leaf, Tensor | int | float | str | None):
                    why = f"has type {type(leaf).__name__}; return tensors, tuples, lists or dicts"
                    raise refusal("the model", "its result", why)
            outputs = [recorder.output(x) if isinstance(x, Tensor) else x for x in leaves]
        except Exception as error:
            vars(error)["failing_layer"] = recorder.graph.layer
            raise
        finally:
            for tensor, value in reversed(recorder.undo):
                for reader in recorder.readers.pop(tensor.untyped_storage().data_ptr(), []):
                    reader.value = reader.value.clone() if reader.value is not None else None
                tensor.data.copy_(value)
    sizes = {size for slot in recorder.slots.values() for size in slot.tensor.shape}
    count, cuts = len(recorder.slots), recorder.graph.cuts
    traced = Trace(outputs, structure, count, recorder.largest, sizes, cuts, recorder.graph.calls)
    recorder.slots.clear()  # views refer back to the recorder, which would hold on to its tensors
    recorder.readers.clear()
    return traced
