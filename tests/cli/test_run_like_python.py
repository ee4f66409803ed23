"""`placewise run` beside `python`. None of these programs imports torch, so they are quick."""

import os
import signal
import subprocess
import sys
import zipfile

import pytest

from placewise._cli import main
from placewise._cli import run as run_command
from placewise._options import Options

FIRST = "placewise: 1 simulated A100 GPU; everything is computed on the CPU\n"
LAST = "placewise: warning: no operation used a simulated GPU, so nothing was checked\n"
SHOW = """
import pickle, sys
class Point: pass
print(sys.argv, sys.path, __name__, globals().get("__file__"), __spec__ and __spec__.name)
print(sorted(globals()), sys.flags, pickle.dumps(Point()), "torch" in sys.modules)
"""


@pytest.fixture
def same_as_python(python, placewise_run):
    def check(*arguments, **options):
        plain, ours = python(*arguments, **options), placewise_run(*arguments, **options)
        assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
        assert ours.stderr == FIRST + plain.stderr + LAST
        return ours

    return check


@pytest.mark.parametrize(
    "arguments",
    [
        ["app/show.py", "--gpus", "3", "-m", "x", "--", "-h", ""],
        ["app/show.py", "--", "a"],
        ["--", "app/show.py", "a"],
        ["-m", "app.show", "--gpus=3", "--", "-c", "--"],
        ["-mapp.show", "a"],
        ["-m", "app"],
        ["-c", SHOW, "--help"],
        ["-", "a"],
        ["app", "a"],
        ["app.zip", "a"],
        ["app.zip/inner"],
    ],
    ids=lambda arguments: " ".join(arguments)[:20],
)
def test_a_program_sees_what_python_shows_it(same_as_python, write, tmp_path, arguments):
    write("app/show.py", SHOW)
    write("app/__main__.py", SHOW)
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr("__main__.py", SHOW)
        archive.writestr("inner/__main__.py", SHOW)
    assert "__main__" in same_as_python(*arguments, stdin=SHOW).stdout


@pytest.mark.parametrize(
    "ending",
    [
        "raise SystemExit(7)",
        "raise SystemExit('in words')",
        "raise KeyboardInterrupt",
        "def f(): 1 / 0\nf()",
        "def broken(:",
        "import os; os._exit(5)",
        "import sys; sys.stderr = None",
    ],
)
def test_a_program_ends_as_under_python(same_as_python, write, tmp_path, ending):
    same_as_python(write("end.py", ending))
    assert not os.listdir(tmp_path / "tmp")


def test_the_last_line_follows_threads_exit_handlers_and_finalizers(placewise_run):
    program = """
import atexit, threading
class Loud:
    def __del__(self, print=print): print("finalizer")
loud = Loud()
atexit.register(print, "handler")
threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
"""
    ended = placewise_run("-c", program, stderr=subprocess.STDOUT)
    assert ended.stdout == f"{FIRST}thread\nhandler\nfinalizer\n{LAST}"


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_ctrl_c_reaches_the_program(environment):
    program = "import time; print(flush=True); time.sleep(60)"
    command = [sys.executable, "-m", "placewise", "run", "-c", program]
    with subprocess.Popen(
        command,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts its background jobs with the signal ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=60)[1]
    assert process.returncode == -signal.SIGINT
    assert said.endswith(f"KeyboardInterrupt\n{LAST}")


def test_flags_of_the_interpreter_are_passed_on(python):
    program = "import sys; print(sys.flags.optimize, sys.warnoptions, sys.stdout.write_through)"
    ended = python("-E", "-Ou", "-Werror", "-m", "placewise", "run", "-c", program)
    assert (ended.stdout, ended.stderr) == ("1 ['error'] True\n", FIRST + LAST)


def test_the_users_sitecustomize_still_runs(same_as_python, write):
    folder = write("site/sitecustomize.py", "print('customized')").parent
    program = "import sitecustomize; print(sitecustomize.__file__)"
    assert same_as_python("-c", program, PYTHONPATH=str(folder)).stdout.startswith("customized\n")


@pytest.mark.skipif(os.name != "posix", reason="needs a shell")
@pytest.mark.parametrize(
    "words",
    [
        ["A=1", "python", "-uI", "show.py"],
        ["A=1 python3 -X utf8 -Em show"],
        ["job.sh"],
        ["bash", "job.sh"],
        ["true && A=1 ./installed"],
    ],
    ids=" ".join,
)
def test_a_whole_command_line_is_simulated(placewise_run, write, words):
    show = "import os, sys; print(os.environ['A'], '_placewise_hook' in sys.modules); exit(3)"
    write("show.py", show)
    write("job.sh", f"A=1 {sys.executable} show.py")
    write("installed", f"#!{sys.executable}\n{show}").chmod(0o700)
    ended = placewise_run(*words)
    assert (ended.returncode, ended.stdout, ended.stderr) == (3, "1 True\n", FIRST + LAST)


def test_a_script_that_is_installed_with_placewise_runs_in_its_python(placewise_run):
    ended = placewise_run("placewise", "--version", PATH=os.defpath)
    assert ended.stdout.startswith("placewise 0.") and ended.stderr == FIRST + LAST


def test_a_command_that_cannot_start_is_named(placewise_run, write):
    write("tool", "#!/absent").chmod(0o700)
    ended = placewise_run("./tool")
    assert ended.returncode == 2 and "cannot start ./tool" in ended.stderr


def test_the_command_loads_little_before_it_turns_into_the_program(python):
    ended = python("-c", "import placewise._cli.run, sys; print(*sys.modules)")
    heavy = {"importlib.metadata", "placewise._report", "placewise._audit", "placewise._dry_run"}
    assert "placewise._cli.run" in ended.stdout and not heavy & set(ended.stdout.split())


def test_where_exec_is_missing_the_program_runs_as_a_child(capfd):
    command = [sys.executable, "-c", "import os; print(os.environ['PLACEWISE_SIMULATION']); 1 / 0"]
    before = dict(os.environ)
    assert run_command._run_as_child(command, Options.checked(gpus=3)) == 1
    said = capfd.readouterr()
    assert '"gpus": 3' in said.out
    assert said.err.endswith(LAST)
    assert os.environ == before


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "name a script"),
        (["-m"], "expected one argument"),
        (["absent.py"], "no file or command 'absent.py'"),
        (["srun", "python", "x.py"], "would start a real job"),
        (["--audit", "json", "sh", "job.sh"], "an audit cannot follow"),
        (["--gpus", "0", "x.py"], "gpus must be from 1"),
        (["--gpus", "two", "x.py"], "--gpus takes a whole number"),
        (["--model", "Z9", "x.py"], "choose from T4"),
        (["--memory", "lots", "x.py"], "such as '16GiB'"),
        (["--gpu", "2", "x.py"], "unrecognized arguments: --gpu"),
    ],
)
def test_a_bad_option_gets_a_short_usage_error(capsys, arguments, complaint):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    usage, error = capsys.readouterr().err.splitlines()
    assert usage.startswith("usage: placewise")
    assert complaint in error
