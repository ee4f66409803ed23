"""The manual's Python blocks run as written: those of one page in order, in one namespace."""

import dataclasses
import re
import runpy
from pathlib import Path

import pytest

import placewise
from placewise._options import TABLE
from placewise._report import rows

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
def test_links_lead_to_files_and_headings(page):
    text = page.read_text(encoding="utf-8")
    for name, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), (name, anchor)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"\]\(.*\)|[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert [name for name in placewise.__all__ if not re.search(rf"`{name}[`(]", reference)] == []


def table_of_options():
    lines = ["| `placewise run` | pytest | ini key | Meaning |", "|---|---|---|---|"]
    for each in TABLE.values():
        flag = f"{each.flag} {each.metavar}".strip()
        key = f"`{each.ini_key}`" * each.in_ini
        meaning = each.help if each.metavar == "TYPE" else each.help[0].upper() + each.help[1:]
        lines.append(f"| `{flag}` | `{each.pytest_flag}` | {key} | {meaning} |")
    return "\n".join(lines)


def test_the_table_of_options_is_that_of_the_code():
    table = table_of_options()
    assert table in (ROOT / "docs/running.md").read_text(encoding="utf-8"), f"paste this:\n{table}"


def test_the_reference_has_every_field_of_the_report():
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    kinds = [placewise.Report, *filter(dataclasses.is_dataclass, vars(rows).values())]
    names = {field.name for kind in kinds for field in dataclasses.fields(kind)}
    assert {name for name in names if f"`{name}`" not in reference} == set()
