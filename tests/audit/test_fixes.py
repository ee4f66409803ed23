"""The edits that the audit proposes, before a replay has tried them."""

import ast
import time
from dataclasses import replace
from pathlib import Path

import pytest

from placewise._audit import fixes, source
from placewise._audit.results import Finding
from placewise._report import Report
from placewise._report.rows import AUDITED, Audit, Edit, Error, Fix, FixKind

START = "import torch as th\nclass Layer:\n    def __init__(self, x: Tensor):\n"


def finding_in(write, text, kind, subject="", rule=""):
    """It is about the outermost call in the last statement."""
    file = str(write("module.py", text))
    statement = source.around(file, len(text.splitlines()))[-1]
    calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
    spot, fix = source.end_of(file, next(calls)), Fix(kind, "", subject)
    cause = f"{file}:{statement.lineno}"
    error = Error(file, spot.line, "", 1, AUDITED, "", "", "", cause, [], rule=rule, fix=fix)
    return Finding(error, spot, spot)


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        (FixKind.PASS_DEVICE, "y = th.ones((2, 3))", "y = th.ones((2, 3), device=x.device)"),
        (FixKind.PASS_DEVICE, "y = th.ones((2))", "y = th.ones((2), device=x.device)"),
        (FixKind.PASS_DEVICE, "y = th.ones(\n2,\n)", "y = th.ones(\n2, device=x.device,\n)"),
        (FixKind.PASS_DEVICE, "y = th.ones(2, device=None)", "y = th.ones(2, device=x.device)"),
        (FixKind.PASS_DEVICE, "y = th.rand(generator=g)", "y = th.rand(generator=g).to(x.device)"),
        (
            FixKind.MOVE_RESULT,
            "y = 'é', th.from_numpy(a)",
            "y = 'é', th.from_numpy(a).to(x.device)",
        ),
        (FixKind.NAME_GPU, "y = y.cuda()", "y = y.to(x.device)"),
        (FixKind.OTHER, "y = x.detach().numpy()", "y = x.detach().cpu().numpy()"),
        (FixKind.MODULE_LIST, "self.a = {'b': f()}", "self.a = th.nn.ModuleDict({'b': f()})"),
        (
            FixKind.REGISTER_BUFFER,
            "self.a: Tensor = th.ones(\n2)  # two",
            'self.register_buffer("a", th.ones(\n2), persistent=False)  # two',
        ),
    ],
)
def test_the_first_proposal(write, kind, before, after):
    subject = "Layer.a" if before.startswith("self") else ""
    rule = "numpy" if kind == FixKind.OTHER else ""
    finding = finding_in(write, f"{START}        {before}\n", kind, subject, rule)
    probed = {line: names[0] for line, names in fixes.probes(finding).items()}
    edits = next(fixes.proposals(finding, probed))
    assert "".join(*fixes.edited(edits).values()) == f"{START}        {after}\n"


def test_what_is_a_list_elsewhere_is_not_made_a_buffer(write):
    text = "class Layer:\n def reset(self): self.a = [0] * 2\n def __init__(self):\n  self.a = f()"
    finding = finding_in(write, text, FixKind.REGISTER_BUFFER, "Layer.a")
    assert list(fixes.proposals(finding, {})) == []


@pytest.mark.parametrize("use", ["self.a[0] += g(x)", "self.a.view(1).add_(x)", "f(x, out=self.a)"])
def test_a_tensor_that_is_written_to_is_not_copied(write, use):
    finding = finding_in(write, f"def f(self, x):\n {use}", FixKind.OTHER, "Layer.a")
    assert list(fixes.proposals(finding, {finding.met[:2]: "x.device"})) == []


def test_a_device_is_not_taken_from_an_argument_that_only_one_branch_uses(write):
    text = "def f(self, x, labels):\n return self.a if self.is_shared else g(self.a, labels)"
    (names,) = fixes.probes(finding_in(write, text, FixKind.OTHER)).values()
    assert "x.device" in names and "labels.device" not in names


def test_of_two_diffs_for_one_line_the_second_is_left_for_the_next_run(write):
    error = finding_in(write, "f(a, b)\n", FixKind.OTHER).error
    errors = [replace(error, edits=[Edit(error.file, 1, "f(a, b)", it)]) for it in ("g(a)", "g(b)")]
    report = Report("A100", False, errors=errors, audit=Audit(["module"], ["cuda"], 1, 1))
    assert "run again" in fixes.applied(report, time.time_ns()).audit.fixed[0]
    assert Path(error.file).read_text().strip() == "g(a)"


def test_a_device_is_not_taken_from_what_other_calls_may_lack(write):
    text = """\
        def f(x, mask=None, scale: float | Tensor = 1.0, *, data: NdarrayOrTensor):
            n = data.shape
            if x.dim():
                y = x.flatten()
            z = torch.ones(3)"""
    (names,) = fixes.probes(finding_in(write, text, FixKind.PASS_DEVICE)).values()
    assert "x.device" in names
    assert not {"mask.device", "scale.device", "y.device", "data.device"} & set(names)
