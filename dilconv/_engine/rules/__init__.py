"""How each op becomes native steps. Importing a module here fills in its part of the table."""

from dilconv._engine.rules import (
    arithmetic,
    gradients,
    layers,
    reductions,
    sequences,
    shapes,
    spectra,
)
from dilconv._engine.rules.table import RULES, Type

__all__ = [
    "RULES",
    "Type",
    "arithmetic",
    "gradients",
    "layers",
    "reductions",
    "sequences",
    "shapes",
    "spectra",
]
