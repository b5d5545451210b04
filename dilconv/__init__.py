"""Fast dilated convolution and window reduction for PyTorch."""

from dilconv import functional, nn, tf
from dilconv._descriptor import ConvolutionDescriptor
from dilconv._options import options

__all__ = ["ConvolutionDescriptor", "functional", "nn", "options", "tf"]
