"""Print what a C compiler needs to include dilconv.h, link its library and find it at run time."""

import argparse
import shlex

from dilconv._runtime.library import C_LIBRARY


def compiler_flags() -> list[str]:
    folder, name = C_LIBRARY.parent, C_LIBRARY.stem.removeprefix("lib")
    return [f"-I{folder}/include", f"-L{folder}", f"-Wl,-rpath,{folder}", f"-l{name}"]


def run(args: argparse.Namespace) -> int:
    print(shlex.join(compiler_flags()))
    return 0
