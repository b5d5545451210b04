"""Builds the native libraries. The metadata is in pyproject.toml."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

SOURCES = Path("csrc")
# Contraction would fuse the int8 epilogue's separately rounded steps; kernels spell out their FMAs.
HOST_FLAGS = ["-std=c++20", "-O2", "-g0", "-ffp-contract=off", "-Wno-psabi"]
# Machine code for Ampere, Ada and Hopper, and PTX that the driver compiles for later GPUs.
DEVICE_FLAGS = [
    "-std=c++20",
    "-O2",
    "-arch=compute_80",
    "-code=sm_80,sm_90,compute_80",
    "-Xcompiler=-fvisibility=hidden",
]
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"
MAIN_LIBRARY = "libdilconv"
C_LIBRARY = f"{MAIN_LIBRARY}_runtime"
C_EXPORTS = "csrc/library/exports.map"
# What needs no torch. The main library and the C library link the same objects.
ENGINE_FOLDERS = ("core", "cpu", "engine")
CUDA_BACKEND = "csrc/torch/cuda_library.cpp"
IS_MACOS = sys.platform == "darwin"
# Lets a library find the others in its own folder.
SEARCH_OWN_FOLDER = "-Wl,-rpath," + ("@loader_path" if IS_MACOS else "$ORIGIN")


def find(folder: str, pattern: str) -> list[str]:
    return sorted(str(path) for path in (SOURCES / folder).rglob(pattern))


def host_library(name: str, sources: list[str], *flags: str) -> Extension:
    library = cpp_extension.CppExtension(
        f"dilconv.{name}",
        sources,
        include_dirs=[str(SOURCES.resolve()), pybind11.get_include()],
        extra_compile_args=[*HOST_FLAGS, STABLE_ABI, *flags],
        depends=find(".", "*.h"),
    )
    # The stable ABI lives in this one library; the others would tie a wheel to one torch release.
    library.libraries = ["torch_cpu"]
    return library


def engine_sources() -> list[str]:
    return [path for folder in ENGINE_FOLDERS for path in find(folder, "*.cpp")]


def cpu_libraries() -> list[Extension]:
    """The ops, which need no Python; the Python module over them; and the library of dilconv.h."""
    bindings = find("torch", "*_bindings.cpp")
    executor = [path for path in find("torch", "*.cpp") if path not in (*bindings, CUDA_BACKEND)]
    c_library = Extension(
        f"dilconv.{C_LIBRARY}",
        find("library", "*.cpp"),
        include_dirs=[str(SOURCES.resolve())],
        extra_compile_args=HOST_FLAGS,
        depends=[*find(".", "*.h"), *engine_sources(), C_EXPORTS, "dilconv/include/dilconv.h"],
        language="c++",
    )
    return [
        # Its symbols are visible to the other two libraries, yet its own calls stay direct.
        host_library(MAIN_LIBRARY, [*engine_sources(), *executor], "-fno-semantic-interposition"),
        host_library("_native", bindings, "-fvisibility=hidden"),
        c_library,
    ]


def naming_flags(file_name: str) -> list[str]:
    """Link flags for a library that others link to by name, and whose own calls stay inside it."""
    if IS_MACOS:
        return [f"-Wl,-install_name,@rpath/{file_name}"]
    return ["-Wl,-Bsymbolic", f"-Wl,-soname,{file_name}"]


def c_exports_only() -> list[str]:
    """Link flags that keep the functions of dilconv.h and what they call, and hide all but them."""
    if IS_MACOS:
        return ["-Wl,-exported_symbol,_dilconv_*", "-Wl,-dead_strip", "-Wl,-x"]
    return [f"-Wl,--version-script={C_EXPORTS}", "-Wl,--gc-sections", "-s", "-pthread"]


def require_same_cuda_as_installed_torch() -> None:
    """Raises LookupError unless the torch that will load the libraries has this one's CUDA.

    pip builds with a torch of its own, and hides the user's behind the variables that -E ignores.
    """
    question = "import torch; print(torch.version.cuda or 'none')"
    answer = subprocess.run([sys.executable, "-E", "-c", question], capture_output=True, text=True)
    if answer.returncode != 0:  # pip is yet to install one, and will choose as it did for the build
        return
    installed = answer.stdout.split()[-1]
    if installed.split(".")[0] != torch.version.cuda.split(".")[0]:
        raise LookupError(
            f"the installed PyTorch (CUDA: {installed}) could not load a library built with pip's "
            f"own (CUDA: {torch.version.cuda}); --no-build-isolation builds with the installed one"
        )


def find_cuda_toolkit() -> Path:
    """The root of a toolkit that suits this torch. Raises LookupError with the reason."""
    if torch.version.cuda is None:
        raise LookupError("this PyTorch is not built for CUDA")
    home = cpp_extension.CUDA_HOME
    nvcc = (home and shutil.which("nvcc", path=Path(home, "bin"))) or shutil.which("nvcc")
    if not nvcc:
        raise LookupError("there is no nvcc under CUDA_HOME or on PATH")
    # The nvcc found may be a wrapper script, whose own place says nothing about the toolkit's.
    steps = subprocess.getoutput(shlex.join([nvcc, "--dryrun", "-c", "any.cu"]))
    found = re.search(r"_HERE_=([^\n]+).*__CUDACC_VER_MAJOR__=(\d+)", steps, re.DOTALL)
    if not found:
        raise LookupError(f"{nvcc} does not work: {steps}")
    if found[2] != torch.version.cuda.split(".")[0] or int(found[2]) < 12:
        raise LookupError(
            f"nvcc is from CUDA {found[2]} and PyTorch from CUDA {torch.version.cuda}; "
            "they must share a major version, 12 or later"
        )
    return Path(found[1]).parent


def cuda_libraries() -> list[Extension]:
    """The CUDA library if DILCONV_BUILD_CUDA is 1, or if it is unset and a toolkit is at hand."""
    wanted = os.environ.get("DILCONV_BUILD_CUDA", "")
    if wanted not in ("", "0", "1"):
        raise SystemExit(f"DILCONV_BUILD_CUDA must be 0 or 1, not {wanted!r}")
    if wanted == "0":
        return []
    try:
        cpp_extension.CUDA_HOME = str(find_cuda_toolkit())
        if not wanted:
            require_same_cuda_as_installed_torch()
    except LookupError as reason:
        if wanted:
            raise SystemExit(f"DILCONV_BUILD_CUDA=1, but {reason}") from None
        print(f"Building without the CUDA library: {reason}")
        return []
    library = cpp_extension.CUDAExtension(
        f"dilconv.{MAIN_LIBRARY}_cuda",
        [*find(".", "*.cu"), *find("cuda", "*.cpp"), CUDA_BACKEND],
        include_dirs=[str(SOURCES.resolve())],
        extra_compile_args={
            "cxx": [*HOST_FLAGS, STABLE_ABI, "-DUSE_CUDA", "-fvisibility=hidden"],
            "nvcc": DEVICE_FLAGS,
        },
        depends=[*find(".", "*.h"), *find(".", "*.cuh")],
    )
    library.libraries = ["cudart", "torch_cpu", "torch_cuda"]
    return [library]


class Build(cpp_extension.BuildExtension):
    """Gives the plain libraries plain names, and links the others to the main one beside them."""

    def run(self) -> None:
        super().run()
        if self.inplace:  # torch.compile finds the backend in the metadata, installed or not
            self.run_command("egg_info")

    def get_ext_filename(self, name: str) -> str:
        is_plain = name.rpartition(".")[2].startswith(MAIN_LIBRARY)
        return f"{Path(*name.split('.'))}.so" if is_plain else super().get_ext_filename(name)

    def build_extensions(self) -> None:
        if IS_MACOS:  # Python makes bundles there, and nothing can link to a bundle
            for name in ("linker_so", "linker_so_cxx"):
                command = getattr(self.compiler, name)
                command[:] = ["-dynamiclib" if word == "-bundle" else word for word in command]
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        main = self.get_ext_fullpath(f"dilconv.{MAIN_LIBRARY}")
        if extension.name.endswith(MAIN_LIBRARY):
            extension.extra_link_args = naming_flags(Path(main).name)
        elif extension.name.endswith(C_LIBRARY):
            folder = str(Path(self.build_temp, f"dilconv.{MAIN_LIBRARY}"))
            extension.extra_objects = self.compiler.object_filenames(engine_sources(), 0, folder)
            extension.extra_link_args = [*naming_flags(f"{C_LIBRARY}.so"), *c_exports_only()]
        else:
            extension.extra_objects = [main]
            extension.extra_link_args = [SEARCH_OWN_FOLDER]
        # ninja keeps one build file to a folder.
        shared = self.build_temp
        self.build_temp = str(Path(shared, extension.name))
        super().build_extension(extension)
        self.build_temp = shared


setup(ext_modules=[*cpu_libraries(), *cuda_libraries()], cmdclass={"build_ext": Build})
