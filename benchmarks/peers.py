"""Inference engines other than eager PyTorch, each set up as well as it can be."""

import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.contenders import Call
from benchmarks.layers import Layer, Tensors

INT8_SCALE = 1 / 1024


def installed(*packages: str) -> bool:
    return all(importlib.util.find_spec(package) for package in packages)


def _onnx_model(layer: Layer, tensors: Tensors, memory_format: str) -> tuple[bytes, Any]:
    """One convolution node, and its input. Engines fold away the channels-last transposes."""
    import numpy as np
    from onnx import helper, numpy_helper

    input = tensors.input
    constants: dict[str, Any] = {"weight": tensors.weight.contiguous().numpy()}
    if input.dtype == torch.int8:
        # Unsigned activations are what x86's dot-product instructions take.
        input = input.view(torch.uint8)
        operator, operands = (
            "QLinearConv",
            ["one", "zero", "weight", "scales", "zeros", "one", "zero", "bias"],
        )
        constants["one"], constants["zero"] = np.array(1, np.float32), np.array(0, np.uint8)
        constants["scales"] = np.full(layer.out_channels, INT8_SCALE, np.float32)
        constants["zeros"] = np.zeros(layer.out_channels, np.int8)
        constants["bias"] = tensors.bias.int().numpy()
    else:
        if layer.bias:
            constants["bias"] = tensors.bias.numpy()
        operator, operands = "ConvTranspose" if layer.transposed else "Conv", list(constants)
    last = memory_format == "last"
    spatial = range(2, layer.rank + 2)
    nodes = [
        helper.make_node(
            operator,
            ["x" if last else "input", *operands],
            ["y" if last else "output"],
            strides=layer.stride,
            dilations=layer.dilation,
            pads=layer.padding * 2,
            group=layer.groups,
            output_padding=layer.output_padding if layer.transposed else None,
        )
    ]
    if last:
        input = input.movedim(1, -1)
        order = [0, layer.rank + 1, *(axis - 1 for axis in spatial)]
        nodes.insert(0, helper.make_node("Transpose", ["input"], ["x"], perm=order))
        nodes.append(helper.make_node("Transpose", ["y"], ["output"], perm=[0, *spatial, 1]))
    array = input.numpy()
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    graph = helper.make_graph(
        nodes,
        layer.name,
        [helper.make_tensor_value_info("input", element, array.shape)],
        [helper.make_tensor_value_info("output", element, None)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString(), array


def onnx_runtime(model: bytes, input: Any) -> Call:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin during a run, but not into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"input": input})


def openvino(model: bytes, input: Any) -> Call:
    # Importing OpenVINO reports usage over the network, unless this module is missing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    from openvino import Core

    core = Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # it would pin the thread that the others run on too
    }
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda: request.infer([input], share_inputs=True, share_outputs=True)


def _of_layer(session: Callable[[bytes, Any], Call]) -> Callable[[Layer, Tensors, str], Call]:
    return lambda *layer: session(*_onnx_model(*layer))


# Each takes an ONNX model, and the array for its one input, which is named "input".
SESSIONS = {"onnxruntime": onnx_runtime, "openvino": openvino}
ENGINES = {name: _of_layer(session) for name, session in SESSIONS.items()}


def quantized_torch(layer: Layer, tensors: Tensors, engine: str) -> Call:
    """PyTorch's quantized convolution with bias and ReLU, its weights packed beforehand."""
    default, torch.backends.quantized.engine = torch.backends.quantized.engine, engine
    scales = torch.full((layer.out_channels,), INT8_SCALE, dtype=torch.float64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that quantized tensors are deprecated
        weight = torch._make_per_channel_quantized_tensor(
            tensors.weight.contiguous(), scales, torch.zeros_like(scales, dtype=torch.int64), 0
        )
        input = torch._make_per_tensor_quantized_tensor(tensors.input.view(torch.uint8), 1.0, 0)
    ops = torch.ops.quantized
    packed = getattr(ops, f"conv{layer.rank}d_prepack")(weight, tensors.bias, *layer.geometry)
    torch.backends.quantized.engine = default
    conv = getattr(ops, f"conv{layer.rank}d_relu")
    return lambda: conv(input, packed, 1.0, 0)


def compiled(module: Callable[..., Any], *inputs: Tensor) -> Call:
    """`torch.compile` with freezing, which folds and prepacks the weights."""
    from torch._inductor import config

    graph = torch.compile(module, dynamic=False)
    with torch.no_grad(), config.patch(freezing=True):
        graph(*inputs)
    return torch.no_grad()(lambda: graph(*inputs))
