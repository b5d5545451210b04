"""The resizings on which ATen's own kernels disagree."""

import math
from collections.abc import Sequence
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true


def is_ambiguous(sizes: Sequence[Any], factors: Sequence[Any] | None) -> bool:
    """Where a fractional factor leaves an axis as long as it was, or twice as long, some kernels
    take it for 1 or 2. Which of them runs depends on the strides, the sizes and the threads.
    """
    return any(
        not isinstance(factor, int | float)
        or (
            1 < factor < 3
            and factor != 2
            and not statically_known_true(size > math.floor(1 / (factor % 1) - 1e-9))
        )
        for size, factor in zip(sizes[::-1], (factors or ())[::-1], strict=False)
        if factor is not None
    )
