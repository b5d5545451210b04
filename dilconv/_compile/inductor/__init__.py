"""Our passes on the graph that AOTAutograd traces, and then Inductor on the rest.

For training that graph holds both directions.
"""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from torch import fx

import dilconv
from dilconv import _passes as passes
from dilconv._compile.inductor import lowering
from dilconv._compile.weights import Weights
from dilconv._passes import constants, nodes, pools, resizing
from dilconv._runtime import private

# Inductor would round these its own way.
_AMBIGUOUS_RESIZINGS: dict[Any, Any] = {
    getattr(nodes.aten, op).vec: functools.partial(resizing.as_one_op, op, if_ambiguous=True)
    for op in resizing.MODES
}


class _Pass(private.CustomGraphPass):
    """One of ours, after any that the user set. Inductor's caches are keyed by its `uuid`."""

    def __init__(self, ours: Callable[[fx.Graph], None], theirs: Any) -> None:
        self._ours = ours
        self._theirs = list(theirs) if isinstance(theirs, Sequence) else [theirs] if theirs else []

    def __call__(self, graph: fx.Graph) -> None:
        for run in (*self._theirs, self._ours):
            run(graph)

    def uuid(self) -> Any:
        theirs = [getattr(each, "uuid", lambda: None)() for each in self._theirs]
        return None if None in theirs else (_source_hash(), *theirs)


@functools.cache
def _source_hash() -> bytes:
    """Of all that shapes a graph: the native libraries give the ops' schemas and results' sizes."""
    package = Path(dilconv.__file__).parent
    files = [*package.rglob("*.py"), *package.glob("_native*.so"), package / "libdilconv.so"]
    return private.hash_files(tuple(sorted(map(str, files))))


def decompositions() -> dict[Any, Any]:
    """Inductor's, less those that would take apart a convolution's gradient or a pool."""

    def is_taken(op: Any) -> bool:
        name = getattr(op, "overloadpacket", op).__name__
        return name == "convolution_backward" or bool(pools.NAME.fullmatch(name))

    return {op: rule for op, rule in private.select_decomp_table().items() if not is_taken(op)}


class _Frozen:
    """Stands in for Inductor's compiler of one ATen graph, and for what that returns."""

    _boxed_call = True

    def __init__(
        self, stored: dict[int, bool], module: fx.GraphModule, examples: Any, **settings: Any
    ) -> None:
        self._weights = Weights(module.graph, stored, greedy=False)
        constants.share_packing_bytes(module.graph)
        module.recompile()
        fixed = [*map(nodes.value, self._weights.placeholders)]
        settings["static_input_idxs"] = list(range(len(fixed)))
        self._compiled = private.compile_fx_inner(
            module, fixed + self._weights.others(examples), **settings
        )

    def __call__(self, args: list[Any]) -> Any:
        inputs = self._weights.current(args, list) + self._weights.others(args)
        args.clear()
        return self._compiled(inputs)


def compile_with_inductor(
    module: fx.GraphModule,
    examples: Sequence[Any],
    settings: dict[str, Any],
    stored: dict[int, bool],
) -> Callable[..., Any]:
    """`settings` are Inductor's, and `stored` marks the weights to freeze."""
    config = private.inductor_config
    for hook, ours in (
        ("joint_custom_pre_pass", functools.partial(passes.rewrite, runner="inductor")),
        ("post_grad_custom_post_pass", lowering.write_into_concatenations),
    ):
        settings[hook] = _Pass(ours, settings.get(hook, getattr(config, hook)))
    compile = functools.partial(
        private.inductor.compile_fx, module, examples, config_patches=settings
    )
    # Given the table itself, Inductor would bypass its caches, since it cannot pickle one.
    with (
        mock.patch.object(private.inductor, "select_decomp_table", decompositions),
        private.replacing_composites(_AMBIGUOUS_RESIZINGS),
    ):
        if not stored:
            return compile()
        settings["freezing"] = False  # Inductor's own, which would do the same job first
        # That cache knows nothing of the inner compiler, and would take frozen graphs for live.
        with private.autograd_config.patch(
            enable_autograd_cache=False, enable_remote_autograd_cache=False
        ):
            return compile(inner_compile=functools.partial(_Frozen, stored))
