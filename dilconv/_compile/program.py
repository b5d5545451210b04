"""The frozen rewrite of an exported program."""

import copy
import secrets
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument

from dilconv import _passes as passes
from dilconv._passes import constants, edges, nodes, norms
from dilconv._passes.nodes import aten

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
# Exported graphs keep these composite ops whole, and the passes read what they consist of.
_COMPOSITES = (
    *(f"{op}{rank}d" for op in ("conv", "conv_transpose") for rank in (1, 2, 3)),
    *(f"{op}{rank}d" for op in ("max_pool", "adaptive_avg_pool") for rank in (1, 2, 3)),
    *("max_pool1d_with_indices", "avg_pool1d", "_convolution_mode", "pad", "batch_norm"),
)


def _decompositions() -> dict[Any, Any]:
    defaults = torch.export.default_decompositions()
    packets = [getattr(aten, name) for name in _COMPOSITES]
    overloads = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    table = {op: defaults[op] for op in overloads if op in defaults}
    table[aten._native_batch_norm_legit_no_training.default] = norms.stored_batch_norm
    return table


def fuse_program(program: ExportedProgram) -> ExportedProgram:
    """A program for inference whose weights are constants, folded into our convolutions.

    Its graph is functional. What it stores is its own: the folded constants as buffers named
    `frozen_*`, and under their old names the tensors that it updates or returns.
    """
    program = program.run_decompositions(_decompositions())
    module = program.graph_module
    graph = module.graph
    signature = copy.deepcopy(program.graph_signature)
    for part in module.modules():
        if isinstance(part, fx.GraphModule):  # the branches and bodies of control flow too
            passes.rewrite(part.graph, compiled=False)
            part.recompile()

    stored = {**program.state_dict, **program.constants}
    specs = dict(zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
    changing = constants.changing_inputs(graph)
    updated = {spec.target for spec in signature.output_specs}
    weights = [
        node
        for node, spec in specs.items()
        if spec.kind in _STORED and spec.target not in updated and node not in changing
        if constants.can_hold(node) and constants.is_dense(node)
    ]
    folded = constants.split_constants(graph, weights, token=secrets.randbits(62) | 1)
    values = folded.compute([stored[specs.pop(node).target] for node in weights])  # type: ignore[index,misc]

    _detach_inputs(graph)

    state = {node.name: tensor for node, tensor in zip(folded.placeholders, values, strict=True)}
    others: dict[str, Any] = {}
    for spec in specs.values():
        if spec.target in stored:
            home = state if spec.target in program.state_dict else others
            home[spec.target] = _detached(stored[spec.target])
    added = [
        InputSpec(InputKind.BUFFER, TensorArgument(node.name), node.name, persistent=True)
        for node in folded.placeholders
    ]
    for spec, result in zip(signature.output_specs, graph.output_node().args[0], strict=True):  # type: ignore[arg-type]
        if isinstance(result, fx.Node):
            spec.arg = type(spec.arg)(result.name)  # type: ignore[call-arg]
    module.recompile()
    return ExportedProgram(
        root=module,
        graph=graph,
        graph_signature=ExportGraphSignature([*added, *specs.values()], signature.output_specs),
        state_dict=state,
        range_constraints=program.range_constraints,
        module_call_graph=program.module_call_graph[:1],
        example_inputs=program.example_inputs,
        constants=others,
    )


def _detach_inputs(graph: fx.Graph) -> None:
    """Chains have no derivatives. A result without a gradient is better than a wrong one."""
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in graph.find_nodes(op="placeholder"):
        is_float = getattr(nodes.value(node), "dtype", None) in nodes.FLOATS
        if is_float and not node.name.startswith("frozen_"):
            readers = [r for r in node.users if r.op != "output" and not edges.writes(r)]
            detached = nodes.Builder(first)(aten.detach.default, node)
            for reader in readers:
                reader.replace_input_with(node, detached)


def _detached(stored: Any) -> Any:
    if not isinstance(stored, Tensor):
        return stored
    tensor = stored.detach().clone()
    is_parameter = isinstance(stored, torch.nn.Parameter)
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
