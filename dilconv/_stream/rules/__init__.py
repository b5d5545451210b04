"""How each ATen op becomes steps. Importing this package fills `call.RULES`."""

from dilconv._stream.rules import channels, pointwise, pools, products, sequences, shapes, windows

__all__ = ["channels", "pointwise", "pools", "products", "sequences", "shapes", "windows"]
