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
    reductions,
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
    compiled = runner == "inductor"
    identities.remove_restridings(graph)
    edges.mark_edges(graph)
    identities.remove_identities(graph)
    convolutions.adopt_convolutions(graph)
    pools.adopt_pools(graph)
    causality.mark_causal_axes(graph)
    if runner == "engine":
        linears.adopt_linears(graph)
    if not compiled:
        statistics.adopt_statistics(graph)
    padding.fold_padding(graph)
    gradients.fuse_activation_gradients(graph)
    epilogue.fold_epilogues(graph)
    graph.eliminate_dead_code()
    prologue.fold_prologues(graph, compiled=compiled)
    graph.eliminate_dead_code()
    if not compiled:
        crops.skip_cropped_cells(graph)
    if runner != "engine":
        layout.choose_layouts(graph, compiled=compiled)
    if compiled:
        reductions.split_reductions(graph)
    graph.eliminate_dead_code()


def _has_work(node: fx.Node) -> bool:
    return nodes.is_ours(node) or any(word in nodes.name(node) for word in _KERNEL_WORDS)
