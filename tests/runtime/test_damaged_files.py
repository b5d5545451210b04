"""Python and C refuse the same files, for the same reasons. fuzz.cpp goes further."""

import io
import random
import re
import struct
from pathlib import Path

import pytest
import torch
from c_library import CError, CModel
from saved_cases import MODELS, case

import dilconv
from dilconv._runtime.library import native

DOCS = Path(__file__).parents[2] / "docs"


def assert_refused(data, message):
    with pytest.raises(ValueError, match=message):
        dilconv.load(io.BytesIO(data))
    with pytest.raises(CError, match=message):
        CModel(data)


def with_word(data, index, value):
    return data[: 8 * index] + struct.pack("<q", value) + data[8 * index + 8 :]


def blocks_of(data):
    """As docs/file-format.md tells a reader to."""
    signature, version, size, _, _, _, count = struct.unpack_from("<8s6q", data)
    assert (signature, version, size) == (b"\x89dilconv", 1, len(data))
    blocks, end = [], 56 + 8 * count
    for length in struct.unpack_from(f"<{count}q", data, 56):
        start = end + -end % 64
        blocks.append(data[start : (end := start + length)])
    assert end == size
    return blocks


def model_file(blocks):
    return native.write_file(native.Contents.model, blocks, [])


def step_kinds(program):
    """Likewise."""
    words = iter(struct.unpack(f"<{len(program) // 8}q", program))

    def skip(count):
        return [next(words) for _ in range(count)]

    def record(fields):
        counts = {"w": lambda: 1, "l": lambda: next(words), "t": lambda: -(-next(words) // 8)}
        return [skip(counts[field]()) for field in fields]

    lists = [
        [record(fields) for _ in range(next(words))]
        for fields in ("www", "w", "twl", "wll", "wtllll", "twl")
    ]
    assert not list(words)
    return {native.STEPS[step[0][0]] for step in lists[4]}


def test_the_cases_hold_every_kind_of_step_and_the_docs_number_it():
    found = set().union(*(step_kinds(blocks_of(case(name)[2])[1]) for name in MODELS))
    assert found == set(native.STEPS)
    page = (DOCS / "file-format.md").read_text()
    listed = re.findall(r"^\| (\d+) \| `(\w+)` \|.*\|.*\|.*\|$", page, re.MULTILINE)
    assert listed == [(str(number), name) for number, name in enumerate(native.STEPS)]
    functions = re.findall(r"(\d+) `(\w+)`", page.partition("## Functions")[2])
    assert functions == [(str(number), name) for number, name in enumerate(native.FUNCTIONS)]


@pytest.mark.parametrize("name", ["tokens", "codec"])
def test_any_cut_or_changed_bit_is_noticed(name):
    data, draw = case(name)[2], random.Random(0)
    assert_refused(b"", "empty")
    assert_refused(data + b"\n", "damaged: it goes on past")
    for size in [*range(1, 80), *draw.sample(range(80, len(data)), 50), len(data) - 1]:
        assert_refused(data[:size], "truncated")
    for at in [*range(80), *draw.sample(range(len(data)), 300), len(data) - 1]:
        changed = bytearray(data)
        changed[at] ^= 1 << draw.randrange(8)
        assert_refused(bytes(changed), "damaged|truncated|newer|not a file that")


def test_other_files_are_told_apart():
    data = case("tokens")[2]
    assert_refused(with_word(data, 1, 2), "format version 2.*needs a newer dilconv")
    assert_refused(with_word(data, 2, 1 << 60), f"truncated: it has {len(data)} of its")
    assert_refused(data.decode("latin-1").encode(), "not a file that dilconv.save wrote")
    torch.save({}, checkpoint := io.BytesIO())
    assert_refused(checkpoint.getvalue(), "a zip archive, as torch saves")


def test_a_huge_file_is_refused_from_its_header(tmp_path):
    for start, message in (b"video", "not a file that"), (case("tokens")[2], "goes on past"):
        with open(path := tmp_path / "huge", "wb") as file:
            file.write(start)
            file.truncate(1 << 40)  # a hole, which takes no room
        with pytest.raises(ValueError, match=message):
            dilconv.load(path)
        with pytest.raises(CError, match=f"cannot open '{path}': .*{message}"):
            CModel(path)
    path.unlink()


def test_a_right_checksum_does_not_save_wrong_blocks():
    nesting, program, shapes, *constants = blocks = blocks_of(case("tokens")[2])
    assert model_file(blocks) == case("tokens")[2]
    for changed, message in [
        ([nesting], "a block is missing"),
        (blocks[:-1], "do not match its constants"),
        ([*blocks[:-1], blocks[-1] + bytes(4)], "do not match its constants"),
        ([nesting, program[:-8], shapes, *constants], "a count is|ends too soon"),
        ([nesting, program + bytes(8), shapes, *constants], "longer than what it holds"),
        ([nesting, with_word(program, 0, 1 << 40), shapes, *constants], "a count is"),
        ([nesting, program, with_word(shapes, 3, 1), *constants], "damaged"),
    ]:
        assert_refused(model_file(changed), message)
    for text in b"", b"[" * 100_000, b"\xff", b"[1, 2, 3]", nesting.replace(b'"tensor", ', b"", 1):
        with pytest.raises(ValueError, match="damaged: its nesting"):
            dilconv.load(io.BytesIO(model_file([text, *blocks[1:]])))
