"""Rewrites of functional ATen graphs, for the compile backend and for exported programs.

Every node carries a fake tensor in `meta["val"]`. A pass changes only what it can prove from those
and from the graph: none reads a weight's values, so the same rewrite serves live and frozen ones.
"""

from torch import fx

from dilconv._passes import (
    convolutions,
    edges,
    epilogue,
    gradients,
    identities,
    layout,
    padding,
    pools,
    prologue,
    reductions,
)


def rewrite(graph: fx.Graph, *, compiled: bool) -> None:
    """Makes every convolution and pool ours, and folds into them what lies around.

    compiled: whether Inductor will fuse the pointwise ops that remain.
    """
    if not edges.is_functional(graph) or not any(map(_has_work, graph.nodes)):
        return
    edges.mark_edges(graph)
    identities.remove_identities(graph)
    convolutions.adopt_convolutions(graph)
    pools.adopt_pools(graph)
    padding.fold_padding(graph)
    gradients.fuse_activation_gradients(graph)
    epilogue.fold_epilogues(graph)
    graph.eliminate_dead_code()
    prologue.fold_prologues(graph, compiled=compiled)
    graph.eliminate_dead_code()
    layout.choose_layouts(graph, compiled=compiled)
    if compiled:
        reductions.split_reductions(graph)
    graph.eliminate_dead_code()


def _has_work(node: fx.Node) -> bool:
    return node.op == "call_function" and any(word in str(node.target) for word in _KERNEL_WORDS)


_KERNEL_WORDS = ("convolution", "pool", "dilconv")
