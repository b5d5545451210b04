"""The `dilations` keyword and attribute that every layer has."""

from typing import Any, ClassVar

from dilconv._ops.arguments import per_axis, require_at_least
from dilconv._ops.descriptor import PerAxis


def pick_dilation(dilation: PerAxis | None, dilations: PerAxis | None) -> PerAxis:
    """Whichever of the two constructor keywords was given, or 1."""
    if dilations is None:
        return 1 if dilation is None else dilation
    if dilation is not None:
        raise TypeError(f"pass dilation or dilations, not both: got {dilation} and {dilations}")
    return dilations


class Dilations:
    """A mixin for layers that keep torch's `dilation` attribute."""

    _ndims: ClassVar[int]
    dilation: Any

    @property
    def dilations(self) -> tuple[int, ...]:
        """`dilation` as one integer per spatial axis."""
        return per_axis("dilation", self.dilation, self._ndims)

    @dilations.setter
    def dilations(self, value: PerAxis) -> None:
        dilations = per_axis("dilations", value, self._ndims)
        require_at_least("dilations", dilations, 1)
        self.dilation = dilations
