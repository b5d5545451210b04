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

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_bias_activation",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
]

# Saved graphs name a function by this module, so private files may move.
for _name in __all__:
    globals()[_name].__module__ = __name__
