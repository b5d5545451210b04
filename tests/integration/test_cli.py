import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dilconv
from dilconv._cli import main, networks
from dilconv._runtime.library import native


def test_info():
    command = [sys.executable, "-m", "dilconv", "info"]
    text = subprocess.check_output(command, text=True, cwd=Path(dilconv.__file__).parents[1])
    for fact in (
        dilconv.__version__,
        torch.__version__,
        *native.available_isas(),
        "threads",
        "CUDA",
    ):
        assert fact in text


def test_check_passes_on_every_instruction_set(capsys):
    assert main(["check"]) == 0
    passed = re.findall(r"cpu (\w+): (\d+) of \2 checks passed", capsys.readouterr().out)
    assert [isa for isa, _ in passed] == native.available_isas()


def test_check_notices_kernels_that_write_nothing(capsys, monkeypatch):
    monkeypatch.setattr(native, "available_isas", lambda: ["generic"])
    with dilconv.options._override_state(dry_run=True):
        assert main(["check"]) == 1
    assert "cpu generic: 0 of" in capsys.readouterr().out


def test_bench_trains_every_network(capsys, monkeypatch):
    for name, (build, shape) in networks.NETWORKS.items():
        monkeypatch.setitem(networks.NETWORKS, name, (build, (*shape[:2], *[6] * len(shape[2:]))))
    assert main(["bench", "--steps", "3"]) == 0
    text = capsys.readouterr().out
    assert text.count("step 3/3") == len(networks.NETWORKS)
    differences = re.findall(r"\dx +(\S+)$", text, re.MULTILINE)
    assert len(differences) == len(networks.NETWORKS)
    assert max(map(float, differences)) < 1e-4


def test_bench_races_one_layer(capsys):
    flags = "--input 1,4,9X9 --kernel 3x1 --dilation 3 --groups 2 --dtype Float64 --channels-last"
    assert main(["bench", *flags.split()]) == 0
    text = capsys.readouterr().out
    assert "weight_grad" in text
    assert float(re.search(r"forward and gradients .* (\S+)$", text)[1]) < 1e-12


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--input 4x4", "3 to 5 positive sizes"),
        ("--input 1x4xeight", "expected sizes"),
        ("--input 1x4x8x8 --kernel 3x3x3", "--kernel needs 1 or 2"),
        ("--input 1x4x8x8 --dilation 0", "--dilation needs"),
        ("--input 1x4x8x8 --groups 3", "divisible by groups"),
        ("--input 1x4x8x8 --dilation 9 --padding 0", "19"),
        ("--input 1x4x8x8 --model volume3d", "not both"),
        ("--dilation 2", "needs --input"),
        ("--steps 0", "positive integer"),
    ],
)
def test_bench_names_a_bad_flag(flags, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *flags.split()])
    assert cause in capsys.readouterr().err.splitlines()[-1]
