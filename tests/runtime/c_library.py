"""dilconv.h through ctypes, and a way to compile programs against it."""

import ctypes
import math
import os
import subprocess
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p

import torch

from dilconv._cli.flags import compiler_flags
from dilconv._runtime.library import C_LIBRARY

DTYPES = {
    0: torch.float32,
    1: torch.float64,
    4: torch.int8,
    5: torch.uint8,
    6: torch.int16,
    7: torch.int32,
    8: torch.int64,
    9: torch.bool,
}


class CTensor(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("dtype", c_int32), ("rank", c_int32), ("sizes", c_int64 * 8)]

    @classmethod
    def of(cls, tensor):
        assert tensor.is_contiguous()
        [dtype] = [number for number, each in DTYPES.items() if each == tensor.dtype]
        return cls(tensor.data_ptr(), dtype, tensor.dim(), tuple(tensor.shape))

    @property
    def shape(self):
        return tuple(self.sizes[: self.rank])

    def copy(self):
        tensor = torch.empty(self.shape, dtype=DTYPES[self.dtype])
        ctypes.memmove(tensor.data_ptr(), self.data, math.prod(self.shape) * tensor.itemsize)
        return tensor


library = ctypes.CDLL(str(C_LIBRARY))
for _name, (_result, *_arguments) in {
    "open": (c_void_p, c_char_p),
    "open_memory": (c_void_p, c_char_p, c_size_t),
    "close": (None, c_void_p),
    "input_count": (c_int, c_void_p),
    "output_count": (c_int, c_void_p),
    "input_name": (c_char_p, c_void_p, c_int),
    "output_name": (c_char_p, c_void_p, c_int),
    "input_shape": (c_int, c_void_p, c_int, POINTER(CTensor)),
    "output_shape": (c_int, c_void_p, c_int, POINTER(CTensor)),
    "is_stream": (c_int, c_void_p),
    "latency": (c_int64, c_void_p),
    "context_new": (c_void_p, c_void_p, c_int, c_int64),
    "context_free": (None, c_void_p),
    "run": (c_int, c_void_p, POINTER(CTensor), POINTER(CTensor)),
    "flush": (c_int, c_void_p, POINTER(CTensor)),
    "reset": (None, c_void_p),
    "last_error": (c_char_p,),
}.items():
    _function = getattr(library, f"dilconv_{_name}")
    _function.restype, _function.argtypes = _result, _arguments


class CError(Exception):
    pass


def call(name, *arguments):
    function = getattr(library, f"dilconv_{name}")
    result = function(*arguments)
    if function.restype and result in (None, -1):
        raise CError(library.dilconv_last_error().decode(errors="replace"))
    return result


class CModel:
    handle = None

    def __init__(self, source):
        if isinstance(source, bytes):
            self.handle = call("open_memory", source, len(source))
        else:
            self.handle = call("open", os.fsencode(source))

    def __del__(self):
        library.dilconv_close(self.handle)

    def ports(self, side):
        """The name, dtype and shape of each input or output."""
        found = []
        for index in range(call(f"{side}_count", self.handle)):
            call(f"{side}_shape", self.handle, index, tensor := CTensor())
            name = call(f"{side}_name", self.handle, index).decode()
            found.append((name, DTYPES[tensor.dtype], tensor.shape))
        return found


class CContext:
    handle = None

    def __init__(self, model, threads=1, longest_chunk=64):
        self.handle = call("context_new", model.handle, threads, longest_chunk)
        self.outputs = (CTensor * call("output_count", model.handle))()

    def __del__(self):
        library.dilconv_context_free(self.handle)

    def __call__(self, *inputs):
        inputs = [x if isinstance(x, CTensor) else x.contiguous() for x in inputs]
        given = [x if isinstance(x, CTensor) else CTensor.of(x) for x in inputs]
        call("run", self.handle, (CTensor * len(given))(*given), self.outputs)
        return [output.copy() for output in self.outputs]

    def flush(self):
        call("flush", self.handle, self.outputs)
        return [output.copy() for output in self.outputs]


def compile_c(source, program, *flags):
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    command = [os.environ.get("CC", "cc"), *strict, source, "-o", program]
    subprocess.run([*command, *(flags or compiler_flags())], check=True)
    return program
