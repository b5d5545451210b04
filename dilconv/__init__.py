"""Fast dilated convolution and window reduction for PyTorch."""
