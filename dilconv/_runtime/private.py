"""Every private name of torch that dilconv uses, so that a new release of torch is one file's work.

Each is looked up when it is first wanted, since importing Dynamo or Inductor takes seconds.
"""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

NAMES = {
    # Ops, autograd and what watches a call.
    "SingleLevelFunction": "torch.autograd.function:_SingleLevelFunction",
    "DispatchKey": "torch._C:DispatchKey",
    "DispatchKeySet": "torch._C:DispatchKeySet",
    "any_requires_grad": "torch._C:_any_requires_grad",
    "backward_pass_id": "torch._C:_current_graph_task_id",
    "excluding_keys": "torch._C:_ExcludeDispatchKeyGuard",
    "is_any_autocast_enabled": "torch._C:_is_any_autocast_enabled",
    "is_forward_grad_enabled": "torch._C:_is_fwd_grad_enabled",
    "is_profiling": "torch.autograd:_profiler_enabled",
    "set_forward_grad_enabled": "torch.autograd.forward_ad:_set_fwd_grad_enabled",
    "single_level_functions": "torch._functorch.utils:enable_single_level_autograd_function",
    "unpack_dual": "torch:_unpack_dual",
    "unwrap_if_dead": "torch._C:_functorch.unwrap_if_dead",
    "will_execute_node": "torch._C:_will_engine_execute_node",
    "has_amx": "torch.cpu:_is_amx_tile_supported",
    "has_amx_float16": "torch.cpu:_is_amx_fp16_supported",
    # The bases of torch's layers.
    "AvgPoolNd": "torch.nn.modules.pooling:_AvgPoolNd",
    "ConvNd": "torch.nn.modules.conv:_ConvNd",
    "ConvTransposeNd": "torch.nn.modules.conv:_ConvTransposeNd",
    "MaxPoolNd": "torch.nn.modules.pooling:_MaxPoolNd",
    # Tracing.
    "OpOverload": "torch._ops:OpOverload",
    "PlainAOTInput": "torch._functorch._aot_autograd.descriptors:PlainAOTInput",
    "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
    "autograd_config": "torch._functorch.config",
    "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
    "composite_ops": "torch._export.utils:_collect_all_valid_cia_ops",
    "dispatch_mode_count": "torch._C:_len_torch_dispatch_stack",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "has_global_hooks": "torch.nn.modules.module:_has_any_global_hook",
    "is_fx_tracing": "torch.fx._symbolic_trace:is_fx_symbolic_tracing",
    "override_composites": "torch.export.exported_program:_override_composite_implicit_decomp",
    "script_isinstance": "torch._jit_internal:_isinstance",
    "split_as_is": "torch._functorch.partitioners:default_partition",
    "split_by_min_cut": "torch._functorch.partitioners:min_cut_rematerialization_partition",
    "suggest_memory_format": "torch._prims_common:suggest_memory_format",
    "are_transforms_active": "torch._C:_are_functorch_transforms_active",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "without_autocast": "torch._C:_DisableAutocast",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "unset_fake_temporarily": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    # Streams.
    "below_views": "torch._C:_AutoDispatchBelowADInplaceOrView",
    "dispatch_mode": "torch._C:_get_dispatch_mode",
    "dispatch_mode_keys": "torch._C:_TorchDispatchModeKey",
    "has_kernel": "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "is_jit_tracing": "torch._C:_is_tracing",
    "no_torch_function": "torch._C:_disabled_torch_function_impl",
    "pytree": "torch.utils._pytree",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "without_dispatch": "torch._C:_DisableTorchDispatch",
    "wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    # Dynamo.
    "SkipFrame": "torch._dynamo.exc:SkipFrame",
    "dynamo_config": "torch._dynamo.config",
    "dynamo_rules": "torch._dynamo.trace_rules:get_torch_obj_rule_map",
    "module_source": "torch._dynamo.source:NNModuleSource",
    "translator": "torch._dynamo.symbolic_convert:InstructionTranslator",
    # Inductor.
    "CustomGraphPass": "torch._inductor.custom_graph_pass:CustomGraphPass",
    "compile_fx_inner": "torch._inductor.compile_fx:compile_fx_inner",
    "hash_files": "torch._inductor.custom_graph_pass:get_hash_for_files",
    "inductor": "torch._inductor.compile_fx",
    "inductor_config": "torch._inductor.config",
    "inductor_ir": "torch._inductor.ir",
    "inductor_lowering": "torch._inductor.lowering",
    "inductor_virtualized": "torch._inductor.virtualized",
    "inductor_wrapper": "torch:_TorchCompileInductorWrapper",
    "select_decomp_table": "torch._inductor.decomposition:select_decomp_table",
    # Tensors and storages.
    "lazy_clone": "torch:_lazy_clone",
    "plain_tensors": "torch._C:DisableTorchFunction",
    "storage_address": "torch._C:_data_address",
    "storage_use_count": "torch._C:_storage_Use_Count",
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    return globals().setdefault(name, pkgutil.resolve_name(NAMES[name]))


def is_held_by_module(placeholder: Any) -> bool:
    """Whether Dynamo reached this input of its graph through an `nn.Module`."""
    source = placeholder._dynamo_source
    while source is not None and not isinstance(source, __getattr__("module_source")):
        source = getattr(source, "base", None)
    return source is not None


def try_again(code: Any) -> None:
    """Has Dynamo compile a function that it gave up on."""
    frames = pkgutil.resolve_name("torch._C._dynamo.eval_frame")
    usual = frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(usual, usual))


def traced_python() -> tuple[list[Any], list[Any]]:
    """The mutable objects and the code that Dynamo has met in the function that it is compiling."""
    output = __getattr__("translator").current_tx().output
    return output.side_effects.keepalive, output.tracing_context.traced_code


def schema_of(op: Any) -> Any:
    return op._schema


def call_kernel(op: Any, key: Any, *arguments: Any, **keywords: Any) -> Any:
    """The op's kernel for one dispatch key."""
    return op._op_dk(key, *arguments, **keywords)


@contextlib.contextmanager
def replacing_composites(table: dict[Any, Callable[..., Any]]) -> Iterator[None]:
    """Tracing calls each function in place of its op, above autograd. It may be NotImplemented."""
    keys = torch.DispatchKey.CompositeImplicitAutograd, torch.DispatchKey.Autograd
    before = {op: dict(op.py_kernels) for op in table}

    def kernel(op: Any, *arguments: Any) -> Any:
        usual = before[op].get(keys[0], functools.partial(op._op_dk, keys[0]))
        result = table[op](*arguments)
        return usual(*arguments) if result is NotImplemented else result

    def install(op: Any, kernels: dict[Any, Any]) -> None:
        op.py_kernels.clear()
        op.py_kernels.update(kernels)
        op._dispatch_cache.clear()

    try:
        for op in table:
            install(op, before[op] | dict.fromkeys(keys, functools.partial(kernel, op)))
        yield
    finally:
        for op in table:
            install(op, before[op])


def padding_sides(layer: Any) -> list[int]:
    """What a stock convolution layer gives `F.pad`, under a `padding_mode` other than zeros."""
    return layer._reversed_padding_repeated_twice


def is_transformed() -> bool:
    """Whether forward mode or a transform of torch.func is active."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def hide_from_dynamo(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable` without its import of Dynamo, which takes seconds."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel


def has_other_views(tensor: Tensor) -> bool:
    """Whether any other tensor has its storage. The storage's Python object counts as one."""
    return __getattr__("storage_use_count")(tensor.untyped_storage()._cdata) > 2


def has_native_holders(tensor: Tensor) -> bool:
    """Whether C++ code holds this very tensor, as a DLPack export and a running op do."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]
