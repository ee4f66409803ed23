"""What keeps an audit's baseline whole: which runs may drop an entry, and what may replace it."""

import json
import os
from dataclasses import replace

import pytest

from placewise._audit import baseline
from placewise._options import Options
from placewise._report import Report
from placewise._report import rows as report_rows
from placewise._report.rows import Audit, Gap
from placewise._report.verdict import verdict
from placewise._run import with_checked_files

ENTRY = {
    "file": "lib.py",
    "function": "make",
    "source": "return torch.ones(2)",
    "occurrence": 1,
    "devices": ["cuda"],
    "test": "test_lib.py::test_loss",
}
WHOLE = report_rows.Tests(2, 0, False, [])


@pytest.fixture
def path(write):
    return write("audit.json", json.dumps({"version": 1, "findings": [ENTRY]}))


def kept_after_an_update(write, path, library="def make():\n    return torch.ones(2)", **changes):
    """In a run that reached the entry's line and found nothing."""
    file = os.path.realpath(write("lib.py", library))
    audit = Audit(["lib"], ["cuda"], 1, 1, sources={file: "lib.py"}, reached={"cuda": {file: [2]}})
    options = Options.checked(audit=["lib"], baseline=str(path), update_baseline=True)
    baseline.applied(replace(Report(audit=audit, tests=WHOLE), **changes), options)
    return json.loads(path.read_text())["findings"]


@pytest.mark.parametrize(
    "changes",
    [
        {"tests": replace(WHOLE, partial=True)},
        {"tests": replace(WHOLE, unfinished=["test_lib.py::test_loss"])},
        {"tests": replace(WHOLE, unfinished=["test_lib.py"])},
        {"tests": None},
        {"gaps": [Gap.fault("it broke")]},
    ],
    ids=["some tests", "its test skipped", "its file skipped", "a script", "a fault"],
)
def test_a_run_that_may_have_missed_a_finding_keeps_it(write, path, changes):
    assert kept_after_an_update(write, path, **changes) == [ENTRY]


def test_a_whole_run_drops_what_now_passes(write, path):
    assert kept_after_an_update(write, path) == []


def test_any_run_drops_code_that_is_gone_and_keeps_other_packages(write, path):
    others = {**ENTRY, "file": "other/lib.py"}
    findings = [ENTRY, {**ENTRY, "file": "lib/gone.py"}, others]
    path.write_text(json.dumps({"version": 1, "findings": findings}))
    assert kept_after_an_update(write, path, "def make(): pass", tests=None) == [others]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<<<<<<< HEAD\n{}\n=======\n{}\n>>>>>>> main\n", "merge conflict"),
        ("[" * 200_000, "recursion"),
        ("[]", "no list of findings"),
        ('{"version": 2, "findings": []}', "version 2"),
        (json.dumps({"version": 1, "findings": [{**ENTRY, "source": None}]}), "1 needs 'source'"),
    ],
    ids=["conflict", "nested", "a list", "newer", "null"],
)
def test_a_broken_baseline_is_refused_with_its_cause(path, text, cause):
    path.write_text(text)
    with pytest.raises(ValueError, match=cause):
        baseline.checked(str(path), updating=True)


def test_an_empty_file_is_an_empty_baseline(path):
    path.write_text("\n")
    assert baseline.read(str(path)) == {}


def test_no_report_replaces_a_baseline(path):
    with pytest.raises(ValueError, match="it is an audit's baseline"):
        with_checked_files(Options.checked(reports=[str(path)]))
    new = str(path.with_name("new.json"))
    both = Options.checked(audit=["lib"], baseline=new, update_baseline=True, reports=[new])
    with pytest.raises(ValueError, match="both the baseline and a report"):
        with_checked_files(both)


def test_a_fault_fails_an_audit_that_found_nothing_and_a_limit_is_counted():
    options = Options.checked(audit=["lib"])
    clean = Report(audit=Audit(["lib"], ["cuda"], 2, 1))
    hung = Gap("lib.py", 1, "", 1, report_rows.LIMIT, "its replay hung", "make")
    assert verdict(clean, options).status == 0
    assert verdict(replace(clean, gaps=[Gap.fault("it broke")]), options).status == 1
    assert "1 function" in verdict(replace(clean, gaps=[hung]), options).lines[-1]


@pytest.mark.parametrize(
    ("words", "partial"),
    [("", False), ("tests", False), ("-k one", True), ("tests/test_a.py", True)],
)
def test_a_run_knows_whether_it_is_partial(python, write, tmp_path, words, partial):
    write("lib.py", "")
    write("tests/test_a.py", "import lib\ndef test_one(): pass\ndef test_two(): pass")
    flags = "--disable-plugin-autoload -pplacewise._pytest.plugin --audit-devices=lib"
    python("-m", "pytest", *flags.split(), "--simulate-report=r.json", *words.split())
    assert json.loads((tmp_path / "r.json").read_text())["tests"]["partial"] == partial
