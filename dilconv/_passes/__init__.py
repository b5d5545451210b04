"""Rewrites of functional ATen graphs, for the compile backend, `fuse` and saved programs.

Every node carries a fake tensor in `meta["val"]`. A pass changes only what it can prove from those
and from the graph: none reads a weight's values, so the same rewrite serves live and frozen ones.
"""

from typing import Literal

from torch import fx

from dilconv._passes import (
    causality,
    convolutions,
    crops,
    edges,
    epilogue,
    gradients,
    identities,
    layout,
    linears,
    nodes,
    padding,
    pools,
    prologue,
    recomputation,
    statistics,
)

# What runs the rewritten graph: native steps, torch's dispatcher or generated code.
Runner = Literal["engine", "torch", "inductor"]
_KERNEL_WORDS = ("convolution", "pool")


def rewrite(graph: fx.Graph, runner: Runner) -> None:
    """Makes every convolution and pool ours, and folds into them what lies around.

    The engine chooses layouts by itself, so for it the graph keeps the marks of `edges`.
    """
    if not edges.is_functional(graph) or not (
        runner == "engine" or any(map(_has_work, graph.nodes))
    ):
        return
    compiled, trains = runner == "inductor", any(map(nodes.is_backward, graph.nodes))
    picks_saved = trains and not compiled  # Inductor picks what its backward pass saves
    steady = recomputation.steady_inputs(graph) if picks_saved else set()
    identities.remove_restridings(graph)
    edges.mark_edges(graph)
    identities.remove_identities(graph)
    convolutions.adopt_convolutions(graph)
    pools.adopt_pools(graph)
    identities.read_sizes_at_their_source(graph)
    causality.mark_causal_axes(graph)
    if runner == "engine":
        (linears.sink_permutations if trains else linears.adopt_linears)(graph)
    if not compiled:
        statistics.adopt_statistics(graph)
    padding.fold_padding(graph)
    if compiled:
        gradients.fuse_activation_gradients(graph)
    elif trains and not has_checkpoints(graph):
        recomputation.recompute_in_backward(graph)
    epilogue.fold_epilogues(graph)
    graph.eliminate_dead_code()
    prologue.fold_prologues(graph, compiled=compiled)
    graph.eliminate_dead_code()
    if picks_saved:
        recomputation.copy_changing_inputs(graph, steady)
        if has_checkpoints(graph):
            recomputation.keep_readers_of_changing_inputs(graph, steady)
    elif not compiled:
        crops.skip_cropped_cells(graph)
    if runner == "engine":
        layout.choose_written_layouts(graph)
    else:
        layout.choose_layouts(graph, compiled=compiled)
    graph.eliminate_dead_code()


def has_checkpoints(graph: fx.Graph) -> bool:
    return any("recompute" in node.meta for node in graph.nodes)


def _has_work(node: fx.Node) -> bool:
    return nodes.is_ours(node) or any(word in nodes.name(node) for word in _KERNEL_WORDS)
