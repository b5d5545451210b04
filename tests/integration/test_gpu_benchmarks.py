"""The arithmetic of the benchmarks that read machine code, and how the race proceeds."""

import pytest

from benchmarks import gpu, sass, tables
from benchmarks.__main__ import main


def program(*lines):
    return sass.parse("\n".join(f"/*{16 * at:04x}*/  {line} ;" for at, line in enumerate(lines)))


NESTED = program("MOV", "MOV", "LDG.E", "@P0 BRA 0x20", "@P1 BRA 0x10", "EXIT", "BRA 0x60", "NOP")


def test_a_loop_counts_once_for_each_trip():
    assert sass.executed(NESTED, (2, 3)) == 2 + 2 * 2 + 2 * 6


def test_loops_that_have_changed_shape_are_an_error():
    with pytest.raises(ValueError, match="2 deep, not 3"):
        sass.executed(NESTED, (1, 2, 3))


def test_the_epilogue_may_skip_options_but_not_stores():
    loop, option = ("FFMA", "@P0 BRA 0x0"), ("@P1 BRA 0x50", "FMUL", "FMUL")
    code = program(*loop, *option, "STG.E", "@P2 EXIT", "IMAD", "@P3 STG.E", "EXIT")
    assert sass.executed(code, (3,)) == 6 + 8
    assert sass.executed(code, (3,), stores=2) == 6 + 6


@pytest.mark.parametrize(
    ("architecture", "registers", "kib", "blocks"),
    [("sm_86", 255, 49, 2), ("sm_86", 255, 50, 1), ("sm_90", 169, 40, 2), ("sm_90", 168, 40, 3)],
)
def test_resident_blocks(architecture, registers, kib, blocks):
    assert sass.resident_blocks(architecture, 128, registers, kib << 10) == blocks


def test_the_race_meets_every_family_first():
    layers = tables.read_table(tables.DILATED)
    families, ordered = {layer.family for layer in layers}, gpu.families_in_turn(layers)
    assert {layer.family for layer in ordered[: len(families)]} == families
    assert sorted(layer.name for layer in ordered) == sorted(layer.name for layer in layers)


def test_the_race_goes_on_after_a_fault_and_reports_when_interrupted(monkeypatch, capsys):
    outcomes, children = [RuntimeError("fault"), {"layer": "measured"}, KeyboardInterrupt()], []

    def call(child, *_):
        children.append(child)
        if isinstance(outcome := outcomes.pop(0), BaseException):
            raise outcome
        return outcome

    monkeypatch.setattr(gpu.Child, "call", call)
    with pytest.raises(SystemExit, match="failed: deeplab_layer3 float32"):
        main(["gpu", "--smoke"])
    assert children[0] is not children[1] is children[2]
    output = capsys.readouterr().out
    assert '{"layer": "measured"}' in output
    assert "Interrupted" in output
