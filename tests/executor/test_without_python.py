"""The ops in a C++ program."""

import re
import subprocess
import sys
from pathlib import Path

import torch

import dilconv

EXAMPLE = Path(__file__).parents[2] / "examples" / "cpp" / "export_and_run.py"


def symbols_needed(path):
    return subprocess.check_output(["nm", "--dynamic", "--undefined-only", path], text=True)


def test_the_libraries_need_neither_python_nor_torchs_classes():
    paths = dilconv.library_paths()
    assert Path(paths[0]).name == "libdilconv.so"
    for path in paths:
        assert not re.findall(r" (?:_?Py|_ZNK?(?:3c10|2at|5torch))\w+", symbols_needed(path))


def test_a_trace_runs_on_those_libraries_alone(tmp_path):
    model, input = dilconv.nn.Conv2d(3, 4, 3, dilation=2), torch.randn(1, 3, 9, 9)
    with torch.no_grad():
        torch.jit.trace(model, input).save(str(tmp_path / "trace.pt"))
        torch.save((input, model(input)), tmp_path / "case.pt")
    script = """
import sys, torch
list(map(torch.ops.load_library, sys.argv[1:]))
trace, (input, expected) = torch.jit.load("trace.pt"), torch.load("case.pt")
assert "dilconv::" in str(trace.inlined_graph) and "dilconv" not in sys.modules
with torch.inference_mode():
    torch.testing.assert_close(trace(input), expected)
"""
    subprocess.run(
        [sys.executable, "-c", script, *dilconv.library_paths()], cwd=tmp_path, check=True
    )


def test_a_package_runs_there(tmp_path):
    printed = subprocess.check_output(
        [
            sys.executable,
            "-c",
            f"import runpy; runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')",
            tmp_path,
        ],
        cwd=Path(dilconv.__file__).parents[1],
        text=True,
    )
    errors = dict(re.findall(r"(\S+): the largest difference from PyTorch is (\S+)", printed))
    assert list(errors) == ["package.pt2"]
    assert max(map(float, errors.values())) < 1e-5

    program = tmp_path / "run_model"
    assert "python" not in re.sub(r"=>.*", "", subprocess.check_output(["ldd", program], text=True))
    files = [tmp_path / name for name in ("package.pt2", "input.pt", "output.pt")]
    forced = subprocess.run(
        [program, *files, *dilconv.library_paths()],
        env={"DILCONV_ALGORITHM": "depthwise"},
        capture_output=True,
        text=True,
    )
    assert "options.algorithm is 'depthwise', which cannot run forward" in forced.stderr
