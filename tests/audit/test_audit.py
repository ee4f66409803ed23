"""The audit from end to end. One inner run serves many checks, since each has to import torch."""

import json
import re
import shutil
import signal
from pathlib import Path

import pytest

from placewise._audit.fork import Fork, Patience
from placewise._report import Report

HERE = Path(__file__).parent
KINDS = (HERE / "kinds.py.txt").read_text()
EXAMPLE = HERE.parents[1] / "examples/audit"
HARMLESS = """
def twice(x): return x + x
def applies(function, x): return function(x)
def twice_in_place(x): return x.mul_(2)
def averages(model, x): return model(x).mean() + torch.normal(0.0, 1.0, (3,)) * x
"""
LOOP = """
def loop(x):
    steps, one = 10**9 if x.is_cuda else 10**5, torch.ones(1)
    for _ in range(steps):
        x = x.add(one)
"""


@pytest.fixture
def run_pytest(python):
    return lambda *words, **variables: python("-m", "pytest", "-q", *words, **variables)


@pytest.fixture
def example(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    return tmp_path / "tinynet/__init__.py"


def marked(word):
    """By line number, what follows `# word` in the package."""
    found = (re.search(rf"# (?:note, )?{word}\b(.*)", line) for line in KINDS.splitlines())
    return {number: match[1] for number, match in enumerate(found, 1) if match}


def line_of(error):
    return int(error.cause.rpartition(":")[2])


@pytest.mark.slow
def test_each_kind_of_bug_is_found_once_and_nothing_else(run_pytest, write, tmp_path):
    devices = "MPS, cuda"
    write("kinds/__init__.py", KINDS)
    write("kinds/test_kinds.py", (HERE / "kinds_tests.py.txt").read_text())
    flags = [f"--simulate-device={devices}", "--simulate-report=r.json", "--simulate-report=r.html"]
    ended = run_pytest(
        "--audit-devices=kinds",
        "--audit-thorough",
        *flags,
        GITHUB_ACTIONS="true",
        GITHUB_WORKSPACE="",
    )
    assert ended.returncode == 1 and "\n9 passed" in ended.stdout, ended.stdout + ended.stderr
    report = Report.from_json(json.loads((tmp_path / "r.json").read_text()))
    types = sorted(devices.lower().split(", "))
    expected = {}
    for line, text in marked("bug").items():
        no_diff, only, fix = re.fullmatch(r"(, no diff)?(?: on (\w+))?(?:: (.*))?", text).groups()
        if only is None or only in types:
            expected[line] = [only] if only else types, fix or "", not no_diff
    assert sorted(map(line_of, report.errors)) == sorted(expected), ended.stdout
    for error in report.errors:
        where, fix, has_diff = expected[line_of(error)]
        assert error.devices == where and error.test.startswith("kinds/test_kinds.py::")
        assert bool(error.edits) == has_diff, error
        assert fix in error.explanation.partition("Likely fix")[2]
        assert f"::error file=kinds/__init__.py,line={line_of(error)}," in ended.stdout
    diffs = [edit.new.strip() for error in report.errors for edit in error.edits]
    assert "return x + ramp.to(x.device)" in diffs  # A line that no test runs needs it on the CPU.
    assert [note.line for note in report.audit.notes] == list(marked("note"))
    assert sorted(entry.line for entry in report.audit.unreached) == list(marked("unreached"))
    assert "torch.ones(3)  # note, unreached" in report.audit.unreached[0].source
    unchecked = {gap.function: gap.text for gap in report.gaps if gap.kind != "expected"}
    assert unchecked.pop("connects") == "it uses the network"
    assert sorted(unchecked) == [
        "Deferred.start",
        "checks",
        "configured",
        "crashes",
        "sends",
        "typo",
    ]
    assert ended.stdout.endswith("7 functions not checked in full\n")
    assert "self.mean = torch.zeros(3)" in (tmp_path / "r.html").read_text()


@pytest.mark.slow
def test_a_baseline_holds_when_lines_move_and_workers_share_one_report(run_pytest, write, example):
    pytest.importorskip("xdist")
    write("pytest.ini", "[pytest]\naudit_devices = tinynet/\naudit_baseline = known.json")
    ended = run_pytest("--audit-update-baseline", "-n2")
    assert ended.returncode == 0 and "the baseline now has 2 findings" in ended.stdout, ended.stdout
    text = example.read_text().replace("randn(x.shape)", "randn_like(x)")
    example.write_text("\n\n" + text.replace("scale * noise", "scale * noise * torch.ones(4)"))
    ended = run_pytest()
    assert ended.returncode == 1 and "1 finding that no longer fails" in ended.stdout
    assert ended.stdout.endswith("1 device bug in 2 replayed calls (1 known from the baseline)\n")


@pytest.mark.slow
def test_coverage_counts_the_tests_and_not_the_replays(run_pytest, write, example):
    pytest.importorskip("pytest_cov")
    gpu_only = "    if x.is_cuda:\n        x = x.cpu()\n    noise ="
    example.write_text(example.read_text().replace("    noise =", gpu_only))
    ended = run_pytest("--audit-devices=tinynet", "--cov=tinynet", "--cov-report=term-missing")
    assert re.search(r"tinynet/__init__.py +\d+ +1 +\d+% +18\n", ended.stdout), ended.stdout
    assert "found 1 device bug" in ended.stdout


@pytest.mark.slow
def test_a_replay_that_hangs_is_dropped_and_an_audit_of_nothing_fails(placewise_run, write):
    write("kinds.py", KINDS)
    program = "import kinds, torch; kinds.hangs(torch.ones(1)); print('done')"
    ended = placewise_run("--audit", "kinds", "-c", program)
    assert (ended.returncode, ended.stdout) == (1, "done\n")
    assert "hangs: its replay hung" in ended.stderr
    assert ended.stderr.endswith("so it fails: no call could be replayed\n")


@pytest.mark.slow
def test_compiled_and_scripted_code_runs_as_it_would(placewise_run, write, example):
    program = """
        import tinynet, torch
        graphs = []
        def backend(graph, inputs):
            graphs.append(graph)
            return graph
        model, x = tinynet.Normalize(4), torch.ones(4)
        torch.compile(model, backend=backend, fullgraph=True)(x)
        print(len(graphs), torch.jit.script(model)(x).sum().item(), tinynet.add_noise(x).dim())
    """
    ended = placewise_run("--audit", "tinynet", write("program.py", program))
    assert ended.stdout == "1 2.0 1\n", ended.stderr
    assert "1 device bug" in ended.stderr and "placewise failed" not in ended.stderr


@pytest.mark.parametrize(
    ("number", "reason"),
    [(signal.SIGINT, "the run was interrupted"), (signal.SIGTERM, "its replay crashed")],
)
def test_ctrl_c_is_no_crash(number, reason):
    fork = Fork(lambda *_: signal.raise_signal(number))
    fork.start(None, Patience(60, 60))
    assert fork.answer().problem == reason


def test_a_script_is_audited(placewise_run, write, example):
    script = write("train.py", "import tinynet, torch\nprint(tinynet.Normalize(1)(torch.ones(1)))")
    ended = placewise_run("--audit", "tinynet", script)
    assert (ended.returncode, ended.stdout) == (1, "tensor([0.5000])\n"), ended.stderr
    assert "Normalize.mean is a plain attribute" in ended.stderr
    assert ended.stderr.endswith("the audit found 1 device bug in 1 replayed call\n")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--audit-devices=TinyNet", "no package 'TinyNet' to audit. Did you mean 'tinynet'?"),
        ("--audit-devices=a=b", "'a=b' is not the name of a package"),
        ("--audit-devices=tinynet --simulate-gpus=2", "cannot be combined with --simulate-gpus"),
        ("--audit-devices=tinynet --audit-baseline=none.json", "there is no baseline 'none.json'"),
        (
            "--audit-devices=tinynet --audit-baseline=test_it.py --audit-update-baseline",
            "cannot read",
        ),
        ("--audit-update-baseline", "--audit-update-baseline is for an audit"),
    ],
)
def test_bad_input_is_a_usage_error(run_pytest, write, flags, complaint):
    write("tinynet.py", "")
    test = write("test_it.py", "def test_it(): pass")
    ended = run_pytest("--disable-plugin-autoload", "-pplacewise._pytest.plugin", *flags.split())
    assert ended.returncode == pytest.ExitCode.USAGE_ERROR and complaint in ended.stderr
    assert test.read_text() == "def test_it(): pass"


def test_a_simulation_that_is_not_used_can_be_made_to_fail(run_pytest, placewise_run, write):
    write("test_it.py", "def test_it(): pass")
    in_pytest = run_pytest("--simulate-gpus=1", "--simulate-fail-if-unused")
    in_shell = placewise_run("--fail-if-unused", "-c", "pass")
    for status, text in (
        (in_pytest.returncode, in_pytest.stdout),
        (in_shell.returncode, in_shell.stderr),
    ):
        assert status == 1 and "error: no operation used" in text.splitlines()[-1]


def test_an_unknown_package_is_refused_before_the_script_runs(placewise_run, example):
    ended = placewise_run("--audit", "tinynett", "-c", "print('ran')")
    assert (ended.returncode, ended.stdout) == (2, "") and "mean 'tinynet'?" in ended.stderr


def test_in_a_large_suite_only_harmless_code_that_cannot_be_copied_is_left_out(
    run_pytest, write, example
):
    example.write_text(example.read_text() + HARMLESS + LOOP)
    conftest = """
        import torch
        from placewise._audit import auditor
        auditor._FREE_FUNCTIONS, auditor._TESTS_PER_FUNCTION = 0, 1e9
    """
    write("conftest.py", conftest)
    test = """
        import tinynet, torch
        def test_more():
            tinynet.loop(tinynet.applies(lambda x: x, tinynet.twice(x := torch.ones(1))))
            assert tinynet.twice_in_place(x).item() == 2
            tinynet.averages(torch.nn.Linear(1, 1), x)
    """
    write("test_more.py", test)
    output = run_pytest("--audit-devices=tinynet").stdout
    assert "applies: it names nothing risky" in output, output
    assert output.endswith("4 device bugs in 6 replayed calls; 1 function not checked in full\n")


def test_fixes_keep_the_format_of_a_file_and_spare_one_that_changed(run_pytest, write, tmp_path):
    text = (
        "# coding: latin-1\r\nimport torch\r\ndef f(x):\r\n\treturn 'é', x + torch.ones( 3{} )  # é"
    )
    (first := tmp_path / "first.py").write_bytes(text.format("").encode("latin-1"))
    first.chmod(0o750)
    second = write("second.py", "import torch\ndef f(x):\n    return x + torch.ones(3)\n")
    tests = """
        import first, second, pytest, torch
        def test_both():
            first.f(torch.ones(3)), second.f(torch.ones(3))
            with open("second.py", "a") as file:
                file.write("# An editor saves it.")
        @pytest.mark.skip(reason="needs CUDA")
        def test_on_a_gpu(): pass
    """
    write("test_it.py", tests)
    ended = run_pytest("--audit-devices=first,second", "--audit-fix")
    assert first.read_bytes() == text.format(", device=x.device").encode("latin-1"), ended.stdout
    assert first.stat().st_mode & 0o777 == 0o750
    assert second.read_text().endswith("torch.ones(3)\n# An editor saves it.")
    assert ended.returncode == 1 and "second.py was left as it is: it changed" in ended.stdout
    assert "1 test skipped for want of a GPU" in ended.stdout


@pytest.mark.slow
def test_only_a_full_run_must_call_each_package(run_pytest, write, example):
    write("other.py", "def twice(x): return x + x")
    write("test_nothing.py", "def test_nothing(): pass")
    assert run_pytest("--audit-devices=other", "-k", "nothing").returncode == 0
    ended = run_pytest("--audit-devices=other,tinynet")
    assert ended.returncode == 1 and ended.stdout.endswith("error: other was never called\n")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["signal", "thread"])
def test_the_wait_for_a_replay_is_no_part_of_a_timeout(run_pytest, write, method):
    pytest.importorskip("pytest_timeout")
    write("slow.py", "import time\ndef read(x, path):\n    time.sleep(0 if x.is_cpu else 3)")
    write(
        "test_it.py",
        "import slow, torch\ndef test_it(tmp_path): slow.read(torch.ones(1), tmp_path)",
    )
    ended = run_pytest("--audit-devices=slow", "--timeout=2", f"--timeout-method={method}")
    assert ended.returncode == 0 and "in 1 replayed call" in ended.stdout, ended.stdout
