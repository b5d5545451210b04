"""`dilconv.save` and `dilconv.load`. docs/file-format.md describes the blocks."""

from __future__ import annotations

import ctypes
import json
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from dilconv._engine import files, nesting
from dilconv._engine.region import Region
from dilconv._runtime.library import native
from dilconv._stream.live import Stream


class SavedModel:
    """A model that `dilconv.load` read. It takes and returns what its program did."""

    def __init__(self, nestings: Any, region: Region) -> None:
        self._args, self._kwargs, self._result = nestings
        self._region = region

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = nesting.flatten(self._args, args, "args")
        inputs += nesting.flatten(self._kwargs, kwargs, "kwargs")
        return nesting.build(self._result, iter(self._region.run(*inputs)))


def _leaves(program: ExportedProgram, specs: Sequence[Any], kind: Any) -> list[Any]:
    """Fake tensors, and the values that were fixed on export."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    arguments = [spec.arg for spec in specs if spec.kind == kind]
    return [x.value if isinstance(x, ConstantArgument) else values[x.name] for x in arguments]


def _shapes(leaves: Sequence[Any], free_size: Any) -> list[int]:
    shapes = [leaf.shape for leaf in leaves if isinstance(leaf, Tensor)]
    words = [len(shapes)]
    for shape in shapes:
        words += [len(shape), *(n if isinstance(n, int) else free_size(n) for n in shape)]
    return words


def _program_file(program: ExportedProgram) -> bytes:
    from dilconv._compile.program import lower_program

    signature, specs = program.graph_signature, program.call_spec
    inputs = _leaves(program, signature.input_specs, InputKind.USER_INPUT)
    outputs = _leaves(program, signature.output_specs, OutputKind.USER_OUTPUT)
    args, kwargs = nesting.describe(specs.in_spec, iter(inputs))["tuple"]
    result = nesting.describe(specs.out_spec, iter(outputs))
    words, constants = lower_program(program, nesting.output_names(result))
    # int() of a free size would fix it in the caller's program.
    shapes = _shapes(inputs, lambda size: size.node.hint) + _shapes(outputs, lambda size: -1)
    text = json.dumps([args, kwargs, result]).encode()
    blocks = [text, words, struct.pack(f"<{len(shapes)}q", *shapes)]
    places = [(constant.data_ptr(), constant.nbytes) for constant in constants]
    data = native.write_file(native.Contents.model, blocks, places)
    native.read_file(data)  # what could not be opened is refused now
    return data


def save(program: ExportedProgram | Stream, path: files.Place) -> None:
    """Writes a `torch.export` program or a Stream, for `dilconv.load` and the C library.

    `path` is a string, a Path or a binary file. A program's free sizes stay free. If an op has no
    native step, the error names it and its layer. A failed save leaves an earlier file whole.
    """
    files.is_path(path, "write")
    if isinstance(program, ExportedProgram):
        data = _program_file(program)
    elif isinstance(program, Stream):
        data = native.write_file(native.Contents.stream, [b"", program._words()], [])
    else:
        raise TypeError(
            "save takes torch.export.export(model, examples) or dilconv.stream(model, example), "
            f"got {type(program).__name__}"
        )
    files.write(path, data)


def _constant(block: memoryview, dtype: int, shape: list[int], strides: list[int]) -> Tensor:
    tensor = torch.empty_strided(
        shape, strides, dtype=getattr(torch, native.DTYPES[dtype]), device="cpu"
    )
    ctypes.memmove(tensor.data_ptr(), bytes(block), len(block))
    return tensor


def _nestings(block: memoryview, inputs: int, outputs: int) -> Any:
    try:
        args, kwargs, result = nestings = json.loads(bytes(block))
        for parts, count in ([args, kwargs], inputs), ([result], outputs):
            tensors = iter(range(count))
            nesting.build({"list": parts}, tensors)
            if list(tensors):
                raise ValueError("a tensor is left over")
    except (ValueError, TypeError, RecursionError):
        raise files.damaged("its nesting does not fit its tensors") from None
    return nestings


def load(path: files.Place) -> Any:
    """Reads what `dilconv.save` wrote: a callable on tensors, or a Stream.

    It runs no code from the file, and raises ValueError if that is truncated, damaged or newer.
    """
    data = files.read(path)
    contents, extents, counts, layouts, layers = native.read_file(data)
    text, words, *rest = (memoryview(data)[start:end] for start, end in extents)
    if contents == native.Contents.stream:
        return Stream._from_words(bytes(words))
    constants = [_constant(x, *layout) for x, layout in zip(rest[1:], layouts, strict=True)]
    return SavedModel(_nestings(text, *counts), Region(bytes(words), layers).bind(constants))
