"""`--keep-going` and `--report`, from the shell and in pytest."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

from placewise._cli import main

FIVE_MISTAKES = """\
import os, torch
from torch import nn
os.chdir("tmp")
model = nn.Linear(4, 3).cuda()
head = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
for _ in range(2):
    y = model(torch.randn(8, 4))
    y = head(y)
    y = y + torch.arange(3)
    loss = nn.functional.cross_entropy(y, torch.zeros(8, dtype=torch.long))
    y.detach().pin_memory()
print("finished")
"""


def test_five_mistakes_in_one_run(placewise_run, write, tmp_path):
    write("train.py", FIVE_MISTAKES)
    done = placewise_run("--keep-going", "--report", "r.json", "--report", "r.html", "train.py")
    assert (done.returncode, done.stdout) == (1, "finished\n")
    errors = json.loads((tmp_path / "r.json").read_text())["errors"]
    assert [(e["line"], e["count"]) for e in errors] == [(7, 2), (8, 4), (9, 2), (10, 2), (11, 2)]
    assert "placewise: 5 placement errors\n" in done.stderr
    assert "train.py:8: y = head(y)  (4 times)" in done.stderr
    assert "y = head(y)" in (tmp_path / "r.html").read_text()
    assert os.listdir(tmp_path / "tmp") == []


def test_a_run_without_mistakes_keeps_its_status(placewise_run):
    assert placewise_run("--keep-going", "-c", "pass").returncode == 0
    assert placewise_run("--keep-going", "-c", "exit(3)").returncode == 3


def test_the_report_is_written_when_the_program_raises(placewise_run, tmp_path):
    program = "import torch; torch.ones(2).cuda() + torch.ones(2)"
    done = placewise_run("--report", "r.json", "-c", program)
    report = json.loads((tmp_path / "r.json").read_text())
    assert (done.returncode, done.stderr.count("Expected all tensors")) == (1, 1)
    assert [e["kind"] for e in report["errors"]] == ["raised"]
    assert [e["bytes"] for e in report["transfers"]] == [8]


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_report_is_written_when_the_program_is_interrupted(number, tmp_path, environment):
    program = "import time, torch; torch.ones(2).cuda() + torch.ones(2); print(); time.sleep(99)"
    command = [sys.executable, "-u", "-m", "placewise", "run", "--keep-going", "--report", "r.json"]
    with subprocess.Popen(
        [*command, "-c", program],
        cwd=tmp_path,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(60) == -number
    assert len(json.loads((tmp_path / "r.json").read_text())["errors"]) == 1


@pytest.mark.parametrize(
    ("path", "problem"),
    [("absent/r.json", "no folder"), ("folder.html", "is a folder"), ("r.pdf", ".json or .html")],
)
def test_an_unusable_path_is_refused_before_the_run(path, problem, tmp_path, capsys):
    (tmp_path / "folder.html").mkdir()
    with pytest.raises(SystemExit) as refused:
        main(["run", "--report", str(tmp_path / path), "-c", "pass"])
    assert refused.value.code == 2
    assert problem in capsys.readouterr().err


def test_a_report_that_cannot_be_written_fails_the_run(placewise_run, tmp_path):
    (tmp_path / "out").mkdir()
    done = placewise_run("--report", "out/r.json", "-c", "import os; os.rmdir('out')")
    assert done.returncode == 1
    assert "cannot write the report" in done.stderr


RANKS = """\
import sys, torch, torch.distributed as dist, placewise

def work(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    x = torch.ones(256 * (rank + 1)).to(rank)
    (x + torch.ones(len(x))).sum().item()
    dist.destroy_process_group()

if __name__ == "__main__":
    try:
        with placewise.simulate(2, keep_going=True, record=True) as simulation:
            torch.multiprocessing.start_processes(work, ("{0}-1",), 2, start_method="{1}")
    except ExceptionGroup as group:
        print(len(group.exceptions), simulation.report().peak_memory)
    torch.multiprocessing.start_processes(work, ("{0}-2",), 2, start_method="{1}")
""".replace("{store}", "{{store}}")


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_several_ranks_give_one_report(method, placewise_run, write, tmp_path):
    if method == "fork" and sys.platform != "linux":
        pytest.skip("needs fork")
    write("ranks.py", RANKS.format(tmp_path / "store", method))
    done = placewise_run("--gpus", "2", "--keep-going", "--report", "r.json", "ranks.py")
    assert done.returncode == 1
    assert "1 [2560, 4608]" in done.stdout.splitlines(), done.stderr  # gloo may print too
    report = json.loads((tmp_path / "r.json").read_text())
    assert [(e["line"], e["count"], e["ranks"]) for e in report["errors"]] == [(6, 2, [0, 1])]
    assert [(e["line"], e["count"], e["bytes"]) for e in report["transfers"]] == [(5, 2, 3072)]
    assert [(e["line"], e["count"]) for e in report["waits"]] == [(5, 2), (6, 2)]
    assert [(gpu["gpu"], gpu["rank"]) for gpu in report["memory"]] == [(0, 0), (1, 1)]
    assert (report["peak_memory"], report["processes"]) == ([2560, 4608], 2)


SUITE = """\
import pytest, torch
STRAY = torch.ones(2)

@pytest.fixture
def untidy():
    yield
    torch.ones(2).cuda() + torch.ones(2)

def test_two():
    x = torch.ones(2).cuda() + STRAY
    x * torch.ones(2)
    print("reached the end")

def test_clean():
    torch.ones(2).cuda().sum().item()

def test_same_tensor():
    torch.ones(2).cuda() - STRAY

def test_own_failure():
    assert (torch.ones(2).cuda() / STRAY).sum() == 0

@pytest.mark.xfail(strict=True)
def test_known():
    torch.ones(2).cuda() @ STRAY

def test_teardown(untidy):
    pass
"""


def test_pytest_fails_each_test_at_its_end(python, write, tmp_path):
    write("test_suite.py", SUITE)
    options = ["--simulate-gpus=1", "--simulate-keep-going", "--simulate-report=r.json"]
    done = python("-m", "pytest", *options, "test_suite.py")
    assert re.search(r"3 failed, 2 passed, 1 xfailed, (\d+ warnings?, )?1 error", done.stdout)
    for text in [
        "placewise: 2 placement errors\n  1. test_suite.py:10",
        "reached the end",
        "placewise: 1 placement error\n  1. test_suite.py:18",
        "1. test_suite.py:21",
        "placewise: the report is in",
    ]:
        assert text in done.stdout
    report = json.loads((tmp_path / "r.json").read_text())
    assert [error["line"] for error in report["errors"]] == [10, 11, 18, 21, 25, 7]


def test_pytest_refuses_what_it_cannot_do(python):
    alone = python("-m", "pytest", "--simulate-keep-going")
    unwritable = python("-m", "pytest", "--simulate-gpus=1", "--simulate-report=absent/r.json")
    assert (alone.returncode, unwritable.returncode) == (4, 4)
    assert "add --simulate-gpus" in alone.stderr
    assert "no folder" in unwritable.stderr
