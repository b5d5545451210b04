"""`torch.compile(backend="dilconv")`: our passes on the ATen graph, then Inductor on the rest.

Dynamo loads this module through an entry point; `import dilconv` does not. The passes run on the
graph that AOTAutograd traces, which for training holds both directions.
"""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch import config as autograd_config
from torch._inductor import config as inductor_config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.decomposition import select_decomp_table

from dilconv import _passes as passes
from dilconv._compile.inductor import freezing, lowering, recycling, respelling
from dilconv._passes import pools


class _Pass(CustomGraphPass):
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
    return get_hash_for_files(tuple(sorted(map(str, Path(__file__).parent.rglob("*.py")))))


def decompositions() -> dict[Any, Any]:
    """Inductor's, less those that would take apart a convolution's gradient or a pool."""

    def is_taken(op: Any) -> bool:
        name = getattr(op, "overloadpacket", op).__name__
        return name == "convolution_backward" or bool(pools.NAME.fullmatch(name))

    return {op: rule for op, rule in select_decomp_table().items() if not is_taken(op)}


def _needs_gradients(module: fx.GraphModule) -> bool:
    results = module.graph.output_node().all_input_nodes
    values = [node.meta.get("example_value") for node in results if node.op != "placeholder"]
    return torch.is_grad_enabled() and any(
        isinstance(v, Tensor) and v.requires_grad for v in values
    )


def _refuse_gradients(*_: object) -> None:
    raise RuntimeError(
        "this call needs gradients, but the model was compiled with the option 'freeze': "
        "call it under torch.no_grad() or torch.inference_mode(), or compile it without 'freeze'"
    )


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options["freeze"]` makes the weights constants. The rest, and `mode`, are Inductor's."""
    options = dict(options or {})
    freeze = options.pop("freeze", False)
    if freeze not in (True, False):
        raise TypeError(f"the option 'freeze' must be True or False, got {freeze!r}")
    trains = _needs_gradients(module)
    if freeze and trains:
        return _refuse_gradients

    settings = torch._TorchCompileInductorWrapper(mode, options, None).config
    for hook, ours in (
        ("joint_custom_pre_pass", functools.partial(passes.rewrite, compiled=True)),
        ("post_grad_custom_post_pass", lowering.write_into_concatenations),
    ):
        settings[hook] = _Pass(ours, settings.get(hook, getattr(inductor_config, hook)))
    respelling.respell(module)
    known = {f"{f.__module__}.{f.__name__}": _source_hash().hex() for f in respelling.FUNCTIONS}
    cacheable = "unsafe_marked_cacheable_functions"  # safe, since their source is in the key
    settings[cacheable] = known | settings.get(cacheable, getattr(inductor_config, cacheable))
    compile: Any = functools.partial(
        compile_fx, config_patches=settings, decompositions=decompositions()
    )
    if freeze:
        settings["freezing"] = False  # Inductor's own, which would do the same job first
        inner = functools.partial(freezing.compile_frozen, freezing.find_weights(module))
        # That cache knows nothing of `inner`, and would mix frozen graphs up with live ones.
        with autograd_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
            compiled = compile(module, example_inputs, inner_compile=inner)
    else:
        compiled = compile(module, example_inputs)
    return compiled if trains else recycling.Recycler(compiled)
