"""Builds the native libraries. The metadata is in pyproject.toml."""

from pathlib import Path

import pybind11
from setuptools import Extension, setup
from torch.utils import cpp_extension

SOURCES = Path("csrc")
# Contraction would fuse the int8 epilogue's separately rounded steps; kernels spell out their FMAs.
HOST_FLAGS = ["-std=c++20", "-O2", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-Wno-psabi"]
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"


def find(folder: str, pattern: str) -> list[str]:
    return sorted(str(path) for path in (SOURCES / folder).rglob(pattern))


def cpu_library() -> Extension:
    library = cpp_extension.CppExtension(
        "dilconv._cpu",
        [*find("cpu", "*.cpp"), "csrc/bindings/cpu_module.cpp"],
        include_dirs=[str(SOURCES.resolve()), pybind11.get_include()],
        extra_compile_args=[*HOST_FLAGS, STABLE_ABI],
        depends=find(".", "*.h"),
    )
    # The stable ABI lives in this one library; the others would tie a wheel to one torch release.
    library.libraries = ["torch_cpu"]
    return library


setup(ext_modules=[cpu_library()], cmdclass={"build_ext": cpp_extension.BuildExtension})
