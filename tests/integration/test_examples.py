"""Runs the Python examples of each page of the manual, in order, in one namespace."""

import re
from pathlib import Path

import pytest

import dilconv

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```(?:python|py)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    namespace = {"__name__": "__main__"}
    # As a reader has them, and put back afterwards whatever an example assigns.
    defaults = {"algorithm": None, "winograd": True, "vendor": True, "autotune": None, "isa": None}
    with dilconv.options.override(**defaults):
        for example in EXAMPLE.finditer(text):
            lines_above = "\n" * text.count("\n", 0, example.start(1))
            exec(compile(lines_above + example[1], page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!\w+://)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
