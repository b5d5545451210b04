"""Fast dilated convolution and window reduction for PyTorch."""

from dilconv import functional, nn, tf
from dilconv._convert import pickles as _pickles
from dilconv._convert.conversion import convert, revert
from dilconv._convert.fuse import fuse
from dilconv._ops.descriptor import ConvolutionDescriptor
from dilconv._runtime.explain import Report, explain
from dilconv._runtime.library import library_paths, release_memory
from dilconv._runtime.options import options
from dilconv._saving import load, save
from dilconv._stream.live import Stream
from dilconv._stream.making import stream

__version__ = "0.2.0"
__all__ = [
    "ConvolutionDescriptor",
    "Report",
    "Stream",
    "convert",
    "explain",
    "functional",
    "fuse",
    "library_paths",
    "load",
    "nn",
    "options",
    "release_memory",
    "revert",
    "save",
    "stream",
    "tf",
]

_pickles.publish()
