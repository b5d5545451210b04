"""Fast dilated convolution and window reduction for PyTorch."""

from dilconv._options import options

__all__ = ["options"]
