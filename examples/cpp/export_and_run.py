"""Runs an AOTInductor package from C++, for a host that has libtorch. examples/c needs none.

python examples/cpp/export_and_run.py FOLDER
"""

import argparse
import os
import subprocess
from pathlib import Path

import torch
from torch import nn

import dilconv


def build_program(folder: Path) -> Path:
    """Compiles run_model.cpp against the libtorch that this torch ships."""
    program, libtorch = folder / "run_model", Path(torch.__file__).parent
    source = Path(__file__).with_name("run_model.cpp")
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", f"-isystem{libtorch}/include"]
    linking = [f"-L{libtorch}/lib", f"-Wl,-rpath,{libtorch}/lib", "-ltorch_cpu", "-lc10", "-ldl"]
    # A package needs libtorch.so, which the program itself never calls, and has no path to it.
    linking += ["-Wl,--no-as-needed", "-ltorch"]
    subprocess.run([*compiler, str(source), "-o", str(program), *linking], check=True)
    return program


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the program and the package go")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)

    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=2, dilation=2),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.ConvTranspose2d(16, 4, 2, 2),
    ).eval()
    input = torch.randn(1, 3, 32, 32)
    torch.save(input, folder / "input.pt")
    with torch.no_grad():
        expected = model(input)
        fused = dilconv.fuse(torch.export.export(model, (input,)))
        torch._inductor.aoti_compile_and_package(fused, package_path=str(folder / "package.pt2"))

    files = [folder / name for name in ("package.pt2", "input.pt", "output.pt")]
    subprocess.run([build_program(folder), *files, *dilconv.library_paths()], check=True)
    error = (torch.load(files[-1]) - expected).abs().max()
    print(f"package.pt2: the largest difference from PyTorch is {error:.1e}")


if __name__ == "__main__":
    main()
