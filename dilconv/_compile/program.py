"""Exported programs: their frozen rewrite, and their lowering to one native program."""

import copy
import operator
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, TensorArgument

from dilconv import _passes as passes
from dilconv._engine import lowering, sizes, words
from dilconv._engine.steps import UnsupportedError, require
from dilconv._passes import constants, edges, nodes, spellings
from dilconv._passes.nodes import aten
from dilconv._runtime import private

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
# Exported graphs keep these composite ops whole, and the passes read what they consist of.
_COMPOSITES = {
    *(f"{op}{rank}d" for op in ("conv", "conv_transpose") for rank in (1, 2, 3)),
    *(f"{op}{rank}d" for op in ("max_pool", "adaptive_avg_pool") for rank in (1, 2, 3)),
    *("max_pool1d_with_indices", "avg_pool1d", "_convolution_mode", "batch_norm", "prelu"),
    *("var", "std", "var_mean"),
}


def _traced(program: ExportedProgram, runner: passes.Runner) -> ExportedProgram:
    """A functional copy, after the passes."""
    defaults = torch.export.default_decompositions()
    table = {
        op: defaults[op]
        for op in private.composite_ops()
        if op in defaults and op not in spellings.WHOLE
        if runner == "engine" or op.overloadpacket.__name__ in _COMPOSITES
    }
    # Export traces as if oneDNN were off, and so takes a channels-last volume for contiguous.
    as_eager = torch.backends.mkldnn.flags(torch.backends.mkldnn.enabled, allow_tf32=None)
    for op in (aten.conv3d.default, aten.conv_transpose3d.input):
        table[op] = as_eager(table[op])
    private.FakeTensorMode.cache_clear()
    program = program.run_decompositions(table | spellings.COMPOSITES | spellings.DECOMPOSITIONS)
    for part in program.graph_module.modules():
        if isinstance(part, fx.GraphModule):  # the branches and bodies of control flow too
            passes.rewrite(part.graph, runner)
            part.recompile()
    return program


def _freeze(
    program: ExportedProgram, specs: dict[fx.Node, Any], *, greedy: bool
) -> dict[fx.Node, Tensor]:
    """Takes the weights out of the graph and of `specs`. Returns the constants in their place."""
    stored = {**program.state_dict, **program.constants}
    changing = set() if greedy else constants.changing_inputs(program.graph)
    updated = {spec.target for spec in program.graph_signature.output_specs}
    weights = [
        node
        for node, spec in specs.items()
        if spec.kind in _STORED and spec.target not in updated and node not in changing
        if constants.can_hold(node) and (greedy or constants.is_dense(node))
    ]
    folded = constants.split_constants(program.graph, weights, greedy=greedy)
    tensors: Any = [stored[specs.pop(node).target] for node in weights]
    return {node: folded.compute(i, tensors) for i, node in enumerate(folded.placeholders)}


def _specs(program: ExportedProgram, signature: ExportGraphSignature) -> dict[fx.Node, Any]:
    return dict(zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))


def _conditions(program: ExportedProgram, symbols: set[Any]) -> list[Any]:
    """What export assumed of the inputs' sizes. It also assumes that none is 0 or 1, idly."""
    found = []
    for size, bounds in program.range_constraints.items():
        found += [size >= bounds.lower] if bounds.lower > 2 else []
        found += (
            [size <= bounds.upper]
            if isinstance(bounds.upper, sympy.Integer) and bounds.upper < 1 << 40
            else []
        )
    for node in program.graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        found += (
            [nodes.value(node.args[0]).node.expr]
            if isinstance(nodes.value(node.args[0]), torch.SymBool)
            else []
        )
    shape_env = nodes.shape_env(program.graph)
    for guard in shape_env.guards if shape_env else ():
        condition = shape_env.simplify(guard.expr)
        is_idle = (
            isinstance(condition, sympy.Ne)
            and condition.rhs in (0, 1)
            and "Mod" not in str(condition)
        )
        found += (
            []
            if is_idle or not (condition.is_Relational or condition == sympy.true)
            else [condition]
        )
    return [
        condition for condition in found if getattr(condition, "free_symbols", set()) <= symbols
    ]


def lower_program(program: ExportedProgram, names: list[str]) -> tuple[bytes, list[Tensor]]:
    """The words and constants of a native program, whose contiguous results have these names."""
    program = _traced(program, "engine")
    for spec in program.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            raise ValueError(
                f"the model writes to {spec.target!r}, and a saved one cannot keep state"
            )
    specs = _specs(program, program.graph_signature)
    values = _freeze(program, specs, greedy=True)
    steps, node = lowering.Lowering(values, is_saved=True), program.graph.output_node()
    try:
        inputs = [(n.name, steps.input(n)) for n in specs if isinstance(nodes.value(n), Tensor)]
        for node in program.graph.nodes:
            is_check = nodes.name(node).startswith(("_assert", "sym_constrain"))
            is_op = node.op == "call_function" and node.target is not operator.getitem
            if is_op and not is_check and not lowering.is_free(node):
                steps.add(node)
        outputs = []
        results = [each for each in node.args[0] if isinstance(each, fx.Node)]  # type: ignore[union-attr]
        for number, result in enumerate(results):
            require(isinstance(nodes.value(result), Tensor), "a result is not a tensor")
            order = list(range(nodes.value(result).dim()))
            outputs.append(steps.output(result, names[number], order))
        symbols = {sizes.linear_symbol(size) for _, input in inputs for size in input.shape}
        needed = [
            size for each in _conditions(program, symbols) for size in sizes.requirements(each)
        ]
        written = words.write(inputs, outputs, needed)
    except UnsupportedError as reason:
        layer = lowering.layer_of(node)
        place = f"layer {layer!r}" if layer else "the model's forward"
        raise ValueError(f"{node.target} in {place} cannot be saved: {reason}") from None
    return written.words, [values.get(each.source, each.source) for each in written.constants]


def fuse_program(program: ExportedProgram) -> ExportedProgram:
    """A program for inference whose weights are constants, folded into our convolutions.

    Its graph is functional. What it stores is its own: the folded constants as buffers named
    `frozen_*`, and under their old names the tensors that it updates or returns.
    """
    program = _traced(program, "torch")
    module, graph = program.graph_module, program.graph
    signature = copy.deepcopy(program.graph_signature)
    stored, specs = {**program.state_dict, **program.constants}, _specs(program, signature)
    values = _freeze(program, specs, greedy=False)
    constants.share_packing_bytes(graph)
    _detach_inputs(graph)

    state = {node.name: tensor for node, tensor in values.items()}
    others: dict[str, Any] = {}
    for spec in specs.values():
        if spec.target in stored:
            home = state if spec.target in program.state_dict else others
            home[spec.target] = _detached(stored[spec.target])
    added = [
        InputSpec(InputKind.BUFFER, TensorArgument(node.name), node.name, persistent=True)
        for node in values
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
