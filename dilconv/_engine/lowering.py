"""Turns the nodes of a rewritten graph into steps, one at a time."""

import functools
import operator
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx

from dilconv._engine import steps
from dilconv._engine.rules import RULES, Type, sequences, spectra
from dilconv._engine.sizes import Sizes
from dilconv._engine.steps import Size, Value, require
from dilconv._engine.words import Output
from dilconv._passes import edges, nodes
from dilconv._runtime import private
from dilconv._runtime.library import native

_PATH_STEP = re.compile(r"\['([^']*)'\]|[\[.](\w+)|, '([^']*)'\)")
_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool


def layer_of(node: fx.Node) -> str:
    """The name in its model of the innermost module that made the node."""
    path = [*node.meta.get("nn_module_stack", {}).values(), ("",)][:-1] or [("",)]
    root, found, rest = path[-1][0].partition("]")
    if not (found and re.search(r"[LG]\[", root)):  # export's paths are plain
        return path[-1][0]
    # A captured part is reached through its stand-in, or through a method that is bound to it.
    rest = re.sub(r"\.forward\._(module|own)\b|\.__self__\b", "", rest)
    return ".".join(
        name for groups in _PATH_STEP.findall(rest) if (name := "".join(groups)) != "_modules"
    )


def is_arithmetic(node: fx.Node) -> bool:
    """Whether it only works out a number from the inputs' sizes."""
    fake = nodes.value(node)
    is_number = isinstance(fake, _SYMBOLIC | int | float) and node.op == "call_function"
    is_of_sizes = not nodes.is_op(node) or nodes.name(node).startswith("sym_")
    return is_number and is_of_sizes and node.target is not operator.getitem


def is_free(node: fx.Node) -> bool:
    """Whether it moves no data, and so can be done again wherever it is wanted."""
    if node.target is operator.getitem and not is_arithmetic(node):
        return is_free(node.args[0])  # type: ignore[arg-type]
    is_view = nodes.is_view(node) and (
        nodes.name(node) in RULES or nodes.name(node) in spectra.VIEWS
    )
    return is_view or node.target is edges.edge or is_arithmetic(node)


def is_complex(node: fx.Node) -> bool:
    """A region takes and gives such a tensor as `view_as_real` has it."""
    return isinstance(fake := nodes.value(node), Tensor) and fake.is_complex()


def size_of(size: Any) -> Size:
    if not isinstance(size, _SYMBOLIC):
        return size
    require(isinstance(size, torch.SymInt), "it takes a number that is computed from sizes")
    return size.node.expr if nodes.static(size) is None else nodes.static(size)


def _type_of(fake: Any) -> Any:
    if isinstance(fake, tuple | list):
        return [_type_of(each) for each in fake]
    require(isinstance(fake, Tensor), "it gives something other than tensors")
    require(
        fake.is_cpu and fake.layout == torch.strided,
        f"it has a tensor on {fake.device}, or a sparse one",
    )
    require(fake.dim() <= native.MOST_RANK, "a tensor has too many axes")
    steps.dtype_number(torch.float32 if fake.dtype == torch.complex64 else fake.dtype)
    return Type(tuple(map(size_of, fake.shape)), fake.dtype)


def _narrowed(result: Any, wanted: Any) -> Any:
    if isinstance(result, list):
        return [*map(_narrowed, result, wanted)]
    return (
        steps.convert(result, wanted.dtype) if result and wanted.dtype in steps.HALVES else result
    )


class Lowering:
    """The steps of one native program. A node that is read without being added is an input."""

    def __init__(self, constants: Collection[fx.Node], *, is_saved: bool = False) -> None:
        self._constants, self._is_saved = constants, is_saved
        self._values: dict[fx.Node, Any] = {}
        self._sizes = Sizes()
        self.stored: dict[fx.Node, Value] = {}  # the inputs and constants, as they lie in memory
        self.added: list[fx.Node] = []

    def add(self, node: fx.Node) -> None:
        """With the nodes that pick its results. Raises UnsupportedError, and then adds nothing."""
        value: Any = self._lower(node)
        users: Any = node.users
        parts = {r: value[r.args[1]] for r in users} if isinstance(value, list) else {node: value}
        require(all(part or not r.users for r, part in parts.items()), "its second result is used")
        self._values |= parts
        self.added += parts

    def output(self, node: fx.Node, name: str, order: list[int]) -> Output:
        if is_complex(node):
            require(not self._is_saved, "a result is complex. Return torch.view_as_real of it")
            return Output(name, spectra.to_pairs(self.value(node)), [*order, len(order)])
        return Output(name, steps.convert(self.value(node), nodes.value(node).dtype), order)

    def input(self, node: fx.Node) -> Value:
        if node not in self.stored:
            kind = "constant" if node in self._constants else "input"
            shape, dtype = _type_of(nodes.value(node))
            stored = Value(kind, shape, dtype, source=node, layer="")
            require(not nodes.has_data_dependent_size(nodes.value(node)), "a size depends on data")
            require(not (self._is_saved and dtype in steps.HALVES), "it has values of a half type")
            if is_complex(node):
                require(kind == "input" and not self._is_saved, "it takes a complex tensor as is")
                stored.shape, stored.dtype = (*stored.shape, 2), torch.float32
            for size in stored.shape:
                self._sizes(size)
            self.stored[node] = stored
        return self.stored[node]

    def value(self, node: fx.Node) -> Any:
        if not isinstance(nodes.value(node), Tensor | tuple | list):
            require(nodes.value(node) is not None, "it takes something other than tensors")
            return size_of(nodes.value(node))
        if node not in self._values:
            if is_free(node):
                self._values[node] = self._lower(node)
            else:
                stored = self.input(node)
                stored = spectra.from_pairs(stored) if is_complex(node) else stored
                is_truth = stored.dtype == torch.bool
                self._values[node] = steps.convert(stored, torch.float32) if is_truth else stored
        return self._values[node]

    def _operand(self, node: fx.Node) -> Any:
        return spectra.Complex(self.value(node)) if is_complex(node) else self.value(node)

    def _lower(self, node: Any) -> Any:
        if node.target is edges.edge:
            return self.value(node.args[0])
        if node.target is operator.getitem:
            return self.value(node.args[0])[node.args[1]]
        name = nodes.name(node)
        is_spectral = name in spectra.TRANSFORMS or any(
            map(is_complex, [node, *node.all_input_nodes])
        )
        is_noise = self._is_saved and name in sequences.NOISES
        has_rule = name in RULES or is_noise or (is_spectral and name)
        require(has_rule and not edges.writes(node), "it has no native step")
        require(not nodes.depends_on_data(node), "a size depends on data")
        require(
            not edges.is_ambiguous_resizing(node),
            "its factor leaves torch's kernels a choice of cells",
        )
        operands = filter(torch.is_tensor, map(nodes.value, node.all_input_nodes))
        require(
            not nodes.is_ours(node) or all(nodes.static(x.numel()) != 0 for x in operands),
            "it is empty",
        )
        given: Any = fx.map_arg(nodes.arguments(node), self._operand)
        wanted = _type_of(nodes.value(node))
        fakes = private.tree_leaves([*map(nodes.value, (node, *node.all_input_nodes))])
        is_half = any(getattr(fake, "dtype", None) in steps.HALVES for fake in fakes)
        require(not (is_half and (self._is_saved or is_spectral)), "it has values of a half type")
        if is_spectral:
            result: Any = spectra.lower(name, wanted, given)
        else:
            require(not any(isinstance(x, complex) for x in given.values()), "it is complex")
            lower = functools.partial(sequences.noise, name) if is_noise else RULES[name]
            result = _narrowed(lower(result=wanted, **given), wanted)
        made = [each for each in (result if isinstance(result, list) else [result]) if each]
        for value in steps.ancestors(made, lambda each: each.layer is not None):
            for size in value.sizes:
                self._sizes(size)
            value.layer = layer_of(node)
        return result
