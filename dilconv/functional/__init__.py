"""Functions in the style of `torch.nn.functional`."""

from dilconv.functional._conv import (
    conv1d,
    conv2d,
    conv3d,
    conv_bias_activation,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from dilconv.functional._pool import (
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from dilconv.functional._window import cumprod, cumsum, reduce_window

__all__ = [
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_bias_activation",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cumprod",
    "cumsum",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "reduce_window",
]

# Saved graphs name a function by this module, so private files may move.
for _name in __all__:
    globals()[_name].__module__ = __name__
