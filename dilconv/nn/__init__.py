"""Layers in the style of `torch.nn`."""

from dilconv.nn._conv import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvBiasActivation1d,
    ConvBiasActivation2d,
    ConvBiasActivation3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from dilconv.nn._pool import AvgPool1d, AvgPool2d, AvgPool3d, MaxPool1d, MaxPool2d, MaxPool3d

__all__ = [
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvBiasActivation1d",
    "ConvBiasActivation2d",
    "ConvBiasActivation3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
]

# Pickles name a layer by this module, so private files may move.
for _name in __all__:
    globals()[_name].__module__ = __name__
