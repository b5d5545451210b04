"""Process-wide switches, exposed as `dilconv.options`. They live in csrc/torch/options.h."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from dilconv._runtime import private
from dilconv._runtime.library import native

_FIELDS = ("algorithm", "winograd", "vendor", "autotune", "isa")


def _parse(field: str, value: Any) -> Any:
    if field not in _FIELDS:
        raise AttributeError(f"no option {field!r}: there are {', '.join(_FIELDS)}")
    if field == "algorithm" and value is not None and not isinstance(value, str):
        raise TypeError(f"options.algorithm must be an algorithm's name or None, got {value!r}")
    parsed = native.current_options()
    parsed.parse(field, str(bool(value) if value in (0, 1) else value), f"options.{field}")
    return getattr(parsed, field)


class Options:
    """Switches that are read whenever a kernel runs. `DILCONV_<FIELD>` presets each.

    algorithm: force one by name for every convolution pass.
    winograd: allow algorithms that trade multiplications for a little rounding.
    vendor: allow PyTorch's own kernels.
    autotune: time the candidates once per problem. None follows `cudnn.benchmark` on CUDA.
    isa: cap the CPU instruction set.
    """

    algorithm: str | None
    winograd: bool
    vendor: bool
    autotune: bool | None
    isa: str
    _vendor_first: bool
    _left_to_vendor: set[tuple[bool, ...]]  # where csrc/torch/choice.h's leaves_to_vendor holds

    def _set(self, values: Mapping[str, Any]) -> None:
        state = native.current_options()
        for field, value in values.items():
            setattr(state, field, value)
        native.set_options(state)
        # Copies, because some are read on every call.
        vars(self).update({field: getattr(state, field) for field in _FIELDS})
        cases = itertools.product((False, True), repeat=3)
        left = {case for case in cases if state.leaves_to_vendor(*case)}
        vars(self).update(_vendor_first=state.vendor_first, _left_to_vendor=left)

    def __setattr__(self, field: str, value: Any) -> None:
        self._set({field: _parse(field, value)})

    def override(self, **values: Any) -> contextlib.AbstractContextManager[None]:
        """Sets fields, for every thread, until the `with` block ends."""
        return self._override_state(**{field: _parse(field, values[field]) for field in values})

    @contextlib.contextmanager
    def _override_state(self, **values: Any) -> Iterator[None]:
        """`override` for any field of the native options, those for tests included."""
        before = native.current_options()
        self._set(values)
        try:
            yield
        finally:
            self._set({field: getattr(before, field) for field in values})

    def __repr__(self) -> str:
        return f"options({', '.join(f'{field}={getattr(self, field)!r}' for field in _FIELDS)})"


options = Options()
options._set(
    {"amx_dtypes": ["bfloat16"] * private.has_amx() + ["float16"] * private.has_amx_float16()}
)
