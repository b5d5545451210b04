"""Fast dilated convolution and window reduction for PyTorch."""

from dilconv import functional, nn, tf
from dilconv._convert import convert, revert
from dilconv._descriptor import ConvolutionDescriptor
from dilconv._explain import Report, explain
from dilconv._fuse import fuse
from dilconv._options import options

__version__ = "0.1.0"
__all__ = [
    "ConvolutionDescriptor",
    "Report",
    "convert",
    "explain",
    "functional",
    "fuse",
    "nn",
    "options",
    "revert",
    "tf",
]
