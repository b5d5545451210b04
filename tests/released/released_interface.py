"""Describes the public interface of the dilconv that is imported, as plain data."""

import inspect

import torch

import dilconv

MODULES = (dilconv, dilconv.functional, dilconv.nn, dilconv.tf)


def _parameters(function):
    """Name, kind and default of each."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _own_members(cls):
    bases = [base for base in cls.__mro__ if base.__module__.startswith("dilconv")]
    return sorted({name for base in bases for name in vars(base) if not name.startswith("_")})


def signatures():
    found = {}
    for module in MODULES:
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            found[path] = _parameters(value) if callable(value) else None
            if inspect.isclass(value):
                for member in _own_members(value):
                    method = getattr(value, member)
                    found[f"{path}.{member}"] = _parameters(method) if callable(method) else None
    return found


def schemas():
    names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("dilconv::")]
    return sorted(
        str(schema) for n in names for schema in torch._C._jit_get_schemas_for_operator(n)
    )
