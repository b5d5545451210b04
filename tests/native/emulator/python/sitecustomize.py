"""With this folder on PYTHONPATH, CPU tensors run on the emulated CUDA kernels, in children too.

It also hides the optional packages that `tests/gpu-check` must do without.
"""

import os
import sys

for name in ("expecttest", "jax", "matplotlib", "onnx", "onnxruntime", "openvino", "xdist"):
    sys.modules[name] = None  # importing it now fails
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"

try:
    import torch

    from dilconv._runtime.library import native

    torch.ops.load_library(os.environ["EMULATED_LIBRARY"])
except Exception as error:  # Python would go on, and test the CPU kernels instead
    raise SystemExit(f"the emulated library did not load: {error!r}") from error

# Tests repeat for each instruction set, which would now be the same kernels again.
native.available_isas = lambda: ["generic"]
