"""How each ATen op becomes steps. Importing this package fills `call.RULES`."""

from dilconv._rewrite.streaming.rules import channels, pointwise, shapes, windows

__all__ = ["channels", "pointwise", "shapes", "windows"]
