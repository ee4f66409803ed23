"""What the audit reads from a package's text."""

import pytest

from placewise._audit import meaning
from placewise._audit.source import Spot
from placewise._report.rows import AUDITED, Error
from placewise._report.terminal import annotations


@pytest.mark.parametrize(
    ("docstring", "expected"),
    [
        ("CPU-only.", True),
        ("Only CPU tensors are supported.", True),
        ("x must be on the CPU.", True),
        ("Args:\n    x: a tensor on the cpu", True),
        ("CUDA is not supported.", True),
        ("Takes CPU or GPU tensors.", False),
        ("Adds noise.\n\nReturns:\n    y: a CPU tensor", False),
        ("On a GPU this should be faster than on the CPU.", False),
        ("Args:\n    offload: whether the history should be kept on CPU", False),
        ("Adds noise.", False),
    ],
)
def test_a_docstring_may_say_that_a_function_is_for_the_cpu(write, docstring, expected):
    file = write("module.py", f"def f(x):\n    {docstring!r}")
    assert meaning.says_cpu_only(str(file), 1) == expected


def test_the_comment_covers_a_whole_statement_or_function(write):
    text = """\
        def f():  # Placewise:ignore
            a = 1
        def g():
            b = max(
                1, 2
            )  # placewise: ignore
            c = 3
    """
    file = str(write("module.py", text))
    assert [line for line in range(1, 8) if meaning.is_ignored(file, line)] == [1, 2, 4, 5, 6]


def test_factories_are_known_by_any_imported_name(write):
    text = """\
        import numpy as np, torch as th
        from torch import arange as count
        def f(x):
            np.zeros(1), th.zeros_like(x)
            th.zeros(1)
            count(3)
    """
    assert sorted(call.lineno for call in meaning.factories(str(write("module.py", text)))) == [
        5,
        6,
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("def test_shape():\n    assert f(1)", True),
        ("import unittest\nclass Case(Base, unittest.TestCase): pass", True),
        ("def test_statistic(x):\n    assert x.dim()\n    return x.mean()", False),
        ("class TestTimePool(Module):\n    def forward(self, x): pass", False),
    ],
)
def test_a_module_is_not_taken_for_tests_by_its_name_alone(write, text, expected):
    assert meaning.is_test_file(str(write("test_it.py", text))) == expected


@pytest.mark.parametrize(
    ("other_branch", "expected"),
    [
        ("return y.numpy()", True),
        ("z = y * 2; return np.sum(z)", True),
        ("z = torch.rand(3); return y + z", True),
        ("return y.cpu().numpy()", False),
        ("return np.zeros(y.shape)", False),
        ("return y * 2", False),
    ],
)
def test_a_branch_that_did_not_run_may_need_a_tensor_on_the_cpu(write, other_branch, expected):
    text = f"def f(x, a):\n y = torch.ones(3)\n if a:\n  {other_branch}\n return x + y"
    file = str(write("module.py", text))
    assert meaning.may_need_on_cpu(Spot(file, 2, 0), Spot(file, 5, 0), ()) == expected


def test_an_annotation_is_one_command_whatever_the_text_holds():
    text = "100%\r\n::warning::x"
    error = Error("a.py", 1, "", 1, AUDITED, "E", text, "", "/w/a,b:c.py:7", [], devices=["mps"])
    (line,) = annotations([error], "/w")
    assert line.startswith("::error file=a%2Cb%3Ac.py,line=7,title=Fails on mps::")
    assert "100%25" in line and line.isprintable()
