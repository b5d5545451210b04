"""Process-wide switches, exposed as `dilconv.options`."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch  # noqa: F401  (the native library links against it)

import dilconv._cpu as _cpu

_FIELDS = ("algorithm", "winograd", "vendor", "autotune", "isa")
_TRUTH = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}
_ISAS = ("generic", "avx2", "avx512", "neon")


class State(NamedTuple):
    """The options at one moment. Hashable, so it is part of every plan's cache key."""

    algorithm: str | None = None
    winograd: bool = True
    vendor: bool = True
    autotune: bool | None = None
    isa: str = _cpu.available_isas()[-1]
    # For tests and benchmarks: one variant of the forced algorithm, and whether the CPU's
    # bfloat16 and int8 dot-product instructions are used.
    variant: str | None = None
    dot_products: bool = True


def _parse_isa(value: Any, name: str) -> str:
    present = _cpu.available_isas()
    if value is None:
        return present[-1]
    if value not in _ISAS:
        raise ValueError(f"{name} must be one of {', '.join(_ISAS)}, got {value!r}")
    if value in present:
        return value
    if value == "avx512" and "avx2" in present:  # a cap above the best present changes nothing
        return "avx2"
    raise ValueError(f"{name} is {value!r}, but this machine has only {', '.join(present)}")


def _parse(field: str, value: Any, name: str) -> Any:
    """Normalises a value for `field`. Errors call it `name`."""
    if isinstance(value, str):
        value = value.strip().lower()
        value = None if value == "none" else value
    if field == "isa":
        return _parse_isa(value, name)
    if field == "algorithm":
        if value is not None and not isinstance(value, str):
            raise TypeError(f"{name} must be an algorithm's name or None, got {value!r}")
        return value
    if value is None and field == "autotune":
        return None
    if isinstance(value, str) and value in _TRUTH:
        return _TRUTH[value]
    if value not in (True, False):
        raise ValueError(f"{name} must be true or false, got {value!r}")
    return bool(value)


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
    _state: State

    def __init__(self, environment: Mapping[str, str]) -> None:
        names = {field: f"DILCONV_{field.upper()}" for field in _FIELDS}
        presets = {
            field: _parse(field, environment[name], name)
            for field, name in names.items()
            if environment.get(name)
        }
        self._install(State(**presets))

    def _install(self, state: State) -> None:
        vars(self).update({field: getattr(state, field) for field in _FIELDS}, _state=state)

    @staticmethod
    def _parse_all(values: Mapping[str, Any]) -> dict[str, Any]:
        for field in values:
            if field not in _FIELDS:
                raise AttributeError(f"no option {field!r}: there are {', '.join(_FIELDS)}")
        return {field: _parse(field, value, f"options.{field}") for field, value in values.items()}

    def __setattr__(self, field: str, value: Any) -> None:
        self._install(self._state._replace(**self._parse_all({field: value})))

    def override(self, **values: Any) -> contextlib.AbstractContextManager[None]:
        """Sets fields, for every thread, until the `with` block ends."""
        return self._override_state(**self._parse_all(values))

    @contextlib.contextmanager
    def _override_state(self, **values: Any) -> Iterator[None]:
        """`override` for any field of `State`, unchecked."""
        before = {field: getattr(self._state, field) for field in values}
        self._install(self._state._replace(**values))
        try:
            yield
        finally:
            self._install(self._state._replace(**before))

    def __repr__(self) -> str:
        return f"options({', '.join(f'{field}={getattr(self, field)!r}' for field in _FIELDS)})"


options = Options(os.environ)
