"""`torch.compile(backend="dilconv")`, and the backend of `fuse(model)`.

Dynamo loads this module through an entry point; `import dilconv` does not. Graphs on the CPU run on
the engine. For float64 and other devices, Inductor generates the code around our ops.
"""

import collections
import copy
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from dilconv._compile import native, weights
from dilconv._runtime import planning, private

_KERNEL_WORDS = re.compile(r"conv(?!ert)|pool")


private.dynamo_rules().pop(torch.jit.isinstance, None)


@torch.compiler.substitute_in_graph(torch.jit.isinstance)
def _isinstance(obj: Any, target_type: Any) -> bool:
    """MONAI's networks ask this way, at which Dynamo would break the graph."""
    if isinstance(target_type, type):
        return isinstance(obj, target_type)
    return private.script_isinstance(obj, target_type)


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


def _correct_the_tracers(example_inputs: Sequence[Any]) -> None:
    # After an export, fake tensors remember a channels-last conv3d as contiguous.
    if any(isinstance(input, Tensor) and input.dim() == 5 for input in example_inputs):
        private.FakeTensorMode.cache_clear()
    # Before torch 2.14 Dynamo lets a bounded deque grow, and empties an OrderedDict that it copies.
    if torch.__version__ < "2.14":
        objects, functions = private.traced_python()
        if any(isinstance(each, collections.deque) and each.maxlen is not None for each in objects):
            raise private.SkipFrame("it uses a deque with a maxlen")
        if any(
            code.co_filename == copy.__file__ and code.co_name == "_reconstruct"
            for code in functions
        ):
            raise private.SkipFrame("it copies an object")


def _is_tagged(input: Any) -> bool:
    """Whether it is of a subclass that only overrides torch's functions, as Dynamo has traced."""
    is_subclass = isinstance(input, Tensor) and type(input) not in (Tensor, torch.nn.Parameter)
    return is_subclass and type(input).__torch_dispatch__ is Tensor.__torch_dispatch__


def _finished(compiled: Callable[..., Any], module: fx.GraphModule, examples: Sequence[Any]) -> Any:
    """It reports the graph break that ends it, and shows the kernels no subclass."""
    tagged = [position for position, input in enumerate(examples) if _is_tagged(input)]
    cause, end = getattr(module, "compile_subgraph_reason", None), None
    if cause and cause.graph_break:
        places = [f"{os.path.basename(each.filename)}:{each.lineno}" for each in cause.user_stack]
        reason = cause.reason.strip().partition("\n")[0]
        end = planning.Choice("graph break", "".join(places[-1:]), "torch", reason=reason)

    def run(*args: Any) -> Any:
        inputs = list(args)
        for position in tagged:
            with private.plain_tensors():
                inputs[position] = inputs[position].as_subclass(Tensor)
        results = compiled(*inputs)
        if end and planning.recordings:
            planning.record(end)
        return results

    return run if tagged or end else compiled


def for_fuse(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """It never generates code. A graph that needs gradients runs on the converted layers."""
    _correct_the_tracers(example_inputs)
    if _needs_gradients(module):
        return module.forward
    stored = weights.find_stored(module, example_inputs)
    return _finished(
        native.compile_inference(module, example_inputs, stored), module, example_inputs
    )


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options["freeze"]` packs the weights once. The rest, and `mode`, are Inductor's."""
    options = dict(options or {})
    freeze = options.pop("freeze", False)
    if freeze not in (True, False):
        raise TypeError(f"the option 'freeze' must be True or False, got {freeze!r}")
    settings = private.inductor_wrapper(mode, options, None).config if mode or options else {}
    trains = _needs_gradients(module)
    if freeze and trains:
        return _refuse_gradients
    _correct_the_tracers(example_inputs)
    stored = weights.find_stored(module, example_inputs) if freeze else {}
    is_ours = freeze or any(
        _KERNEL_WORDS.search(str(node.target))
        for node in module.graph.nodes
        if node.op.startswith("call")
    )
    is_native = is_ours and native.suits_engine(module)
    if is_native and trains:
        compiled = native.compile_training(module, example_inputs)
    elif is_native:
        compiled = native.compile_inference(module, example_inputs, stored)
    else:
        from dilconv._compile.inductor import compile_with_inductor  # which takes seconds

        compiled = compile_with_inductor(module, example_inputs, settings, stored)
    return _finished(compiled, module, example_inputs)
