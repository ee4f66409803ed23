"""The examples, as real processes, with those of `ddp.py` on loopback under each launcher."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
DDP = [EXAMPLES / "ddp.py", "--epochs", "2"]


@pytest.fixture(autouse=True)
def _needs(environ):
    pytest.importorskip("sklearn")
    pytest.importorskip("tqdm")
    environ(OMP_NUM_THREADS=1)


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def mpirun(flavour, banner):
    """The `mpirun` of one implementation. Debian gives each a suffix, so both can be installed."""
    for folder in os.get_exec_path():
        for name in (f"mpirun.{flavour}", "mpirun"):
            if (path := shutil.which(name, path=folder)) and banner in run(path, "--version"):
                return path
    pytest.skip(f"needs the mpirun of {flavour} on the PATH")


def assert_two_ranks_agree(printed):
    assert sorted(re.findall(r"rank (\d) of 2 on \S+ weights equal", printed)) == ["0", "1"]


def test_digits():
    printed = run(sys.executable, EXAMPLES / "digits.py")
    assert re.search(r"train: device \S+ precision torch.float16", printed)
    assert "test: device cpu, precision torch.float32" in printed
    scores = dict(re.findall(r"(\w+) accuracy: ([\d.]+)%", printed))
    assert min(float(scores["float32"]), float(scores["int8"])) >= 97


def test_ddp_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    assert_two_ranks_agree(run(*torchrun, *meeting, *DDP))


def test_ddp_under_open_mpi():
    launcher = [mpirun("openmpi", "Open MPI"), "--oversubscribe"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        launcher.append("--allow-run-as-root")
    assert_two_ranks_agree(run(*launcher, "-n", "2", sys.executable, *DDP))


def test_ddp_under_mpich(environ):
    environ(MASTER_PORT=free_port())
    assert_two_ranks_agree(run(mpirun("mpich", "HYDRA"), "-n", "2", sys.executable, *DDP))


@pytest.mark.slow
def test_ddp_alone():
    assert re.search(r"rank 0 of 1 on \S+ weights equal", run(sys.executable, *DDP))


@pytest.mark.slow
def test_sentiment():
    pytest.importorskip("transformers")
    printed = run(sys.executable, EXAMPLES / "sentiment.py")
    assert "weights torch.bfloat16, ids torch.int64" in printed
    assert re.findall("POSITIVE|NEGATIVE", printed) == ["POSITIVE", "NEGATIVE"]


def test_the_demo_on_a_simulated_gpu():
    simulated = [sys.executable, "-m", "placewise", "run"]
    printed = run(*simulated, EXAMPLES / "digits.py", "--epochs", "1")
    assert "train: device cuda:0, precision torch.float16" in printed
    assert "int8 accuracy" in printed
    assert "model.0.mean is a plain attribute" in run(*simulated, EXAMPLES / "caught_bug.py")
