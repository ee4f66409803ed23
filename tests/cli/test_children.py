"""Child Pythons under `simulate()`, and the parts that reach them."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

import placewise
from placewise._children import environment as children
from placewise._children import inbox as channel
from placewise._options import Options
from placewise._patching import Patches
from placewise._report import Report, merged, since
from placewise._report.rows import Gap


@pytest.fixture
def inherited(environment):
    environment.update(children.variables(Options.checked(gpus=2)))


def test_a_child_inherits_from_the_context_manager_which_leaves_nothing_behind():
    before = dict(os.environ), subprocess.Popen.__init__
    command = [sys.executable, "-c", "import torch; print(torch.ones(1).cuda(2).device)"]
    with placewise.simulate(gpus=3):
        assert subprocess.check_output(command, text=True) == "cuda:2\n"
    assert (dict(os.environ), subprocess.Popen.__init__) == before


def test_a_child_without_torch_loads_only_the_hook(python, environment):
    program = "import sys; print(*sys.modules)"
    plain = python("-c", program).stdout.split()
    environment.update(children.variables(Options.checked(gpus=2)))
    added = set(python("-c", program).stdout.split()) - set(plain)
    assert added <= {"sitecustomize", "_placewise_hook", "__future__", "gc"}


def test_a_child_that_lacks_torch_gets_the_usual_error(python, inherited):
    ended = python("-c", "import sys; sys.path.clear(); import torch")
    assert ended.stderr.endswith("ModuleNotFoundError: No module named 'torch'\n")
    assert "placewise" not in ended.stderr


def test_a_child_that_lacks_placewise_is_told_and_goes_on(python, inherited, write):
    write("torch.py", "name = 'a small torch'")
    program = "import sys; sys.modules['placewise'] = None; import torch; print(torch.name)"
    ended = python("-c", program)
    assert (ended.returncode, ended.stdout) == (0, "a small torch\n")
    assert ended.stderr.startswith("placewise: no simulated GPUs in ")


def test_asking_whether_torch_exists_starts_nothing(python, inherited):
    program = (
        "import importlib.util, sys; spec = importlib.util.find_spec('torch');"
        "print(spec.loader.is_package('torch'), 'placewise' in sys.modules)"
    )
    assert python("-c", program).stdout == "True False\n"


def test_an_inbox_keeps_the_last_report_of_each_sender():
    patches = Patches()
    inbox = channel.Inbox(patches)
    patches.undo()
    first, second = channel.new_sender(), channel.new_sender()

    def counts():
        return sorted(report.operations for report in inbox.reports())

    channel.post(inbox.address, first, Report(operations=1))
    channel.post(inbox.address, second, Report(operations=2))
    assert counts() == [1, 2]
    channel.post(inbox.address, second, Report(operations=3))
    inbox.close()
    channel.post(inbox.address, second, Report(operations=4))
    assert counts() == [1, 3] and not os.path.exists(inbox.address)


def test_counts_add_and_subtract():
    a, b = Gap.fault("a"), Gap.fault("b")
    early, more = Report(operations=1, gaps=[a]), Report(operations=2, gaps=[a, b])
    both = merged([early, more])
    assert both == Report(operations=3, gaps=[replace(a, count=2), b])
    assert since(both, early) == more
    assert since(early, early) == Report()


@pytest.mark.parametrize(
    ("damage", "status", "clause"),
    [
        ("os.environ['PLACEWISE_SIMULATION'] = '{'", 1, "; error: no simulated GPUs in"),
        ("open('placewise.py', 'w').write('raise ImportError')", 0, "; no simulated GPUs in"),
    ],
    ids=["broken", "absent"],
)
def test_a_child_whose_simulation_cannot_start_is_in_the_verdict(
    placewise_run, write, damage, status, clause
):
    write("torch.py", "")
    program = f"import os, subprocess, sys; {damage}\n"
    program += "subprocess.run([sys.executable, '-c', 'import torch'])"
    ended = placewise_run("-c", program)
    assert ended.returncode == status and clause in ended.stderr.splitlines()[-1]
