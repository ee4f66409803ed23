"""The manual's Python blocks run as written: those of one page in order, in one namespace."""

import re
import runpy
from pathlib import Path

import pytest

import placewise

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def program_of(page):
    """The page's Python blocks, each on the lines that it has in the page."""
    lines, inside = [], False
    for line in page.read_text(encoding="utf-8").splitlines():
        is_fence = line.startswith("```")
        lines.append(line if inside and not is_fence else "")
        if is_fence:
            inside = line == "```python"
    return "\n".join(lines)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if program_of(page).strip()], ids=lambda page: page.name
)
def test_the_blocks_run(page, tmp_path, monkeypatch, environ):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(program_of(page), encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)[^)]*\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert [name for name in placewise.__all__ if not re.search(rf"`{name}[`(]", reference)] == []
