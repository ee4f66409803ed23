"""Starting ranks on their GPUs, and ending a job when one of them fails."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

PROMPTLY = 120  # seconds, on a busy machine. A rank left waiting would wait for 600.


@pytest.fixture(params=["torchrun", "mpirun"])
def two_ranks(request, launcher, environ):
    if request.param == "torchrun":
        return lambda *arguments: launcher.torchrun(2, *arguments, seconds=PROMPTLY)
    mpirun = shutil.which("mpirun.openmpi") or pytest.skip("needs Open MPI")
    options = ["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]
    command = [mpirun, *options, "-n", "2", *launcher.placewise(gpus=2)]
    return lambda *arguments: launcher.run(*command, *arguments, seconds=PROMPTLY)


def assert_rank_one_is_blamed(status, output):
    assert status != 0
    assert "Expected all tensors to be on the same device" in output
    assert "forgotten = torch.zeros(2)" in output


@pytest.mark.slow
def test_init_distributed_binds_each_rank_before_its_group_starts(two_ranks):
    status, output = two_ranks("bind.py", "init_distributed")
    assert status == 0, output
    for rank in range(2):
        assert f"rank {rank} starts on cuda:{rank}" in output
        assert f"rank {rank} has 1.5 on cuda:{rank} by nccl" in output


@pytest.mark.slow
def test_every_rank_of_a_script_that_forgets_to_bind_is_told(two_ranks):
    status, output = two_ranks("bind.py", "forgetting")
    assert status != 0
    assert "Duplicate GPU detected" in output
    for rank in range(2):
        assert f"rank {rank} is told: Likely fix: ranks 0 and 1 share GPU 0" in output
    assert "torch.cuda.set_device(local_rank) before init_process_group" in output


def test_spawn_raises_the_error_of_the_rank_at_fault(launcher):
    status, output = launcher.run(*launcher.placewise(2), "failing.py", "masked", seconds=PROMPTLY)
    for rank in range(2):
        assert f"rank {rank} has [2.0, 2.0] on cuda:0" in output
    assert_rank_one_is_blamed(status, output)
    assert "Process 1 terminated with the following error" in output


@pytest.mark.slow
def test_torchrun_ends_with_the_rank_at_fault(launcher):
    status, output = launcher.torchrun(2, "failing.py", "bound", seconds=PROMPTLY)
    assert_rank_one_is_blamed(status, output)
    assert "1 (local_rank: 1)" in output.partition("Root Cause")[2]


@pytest.mark.slow
def test_without_a_launcher_the_survivor_points_to_the_rank_at_fault(launcher):
    port = launcher.free_port()

    def run(rank):
        command = [*launcher.placewise(1), "failing.py", "two-machines", rank]
        return launcher.run(*command, seconds=PROMPTLY, MASTER_PORT=port)

    with ThreadPoolExecutor() as pool:
        (status, output), culprit = pool.map(run, range(2))
    assert_rank_one_is_blamed(*culprit)
    assert status != 0
    assert "rank 0 has [2.0, 2.0] on cuda:0" in output
    assert "rank 1 failed or finished without its part in all_reduce" in output


@pytest.mark.slow
@pytest.mark.parametrize("leaver", [0, 2])
def test_a_rank_that_ends_early_is_found_within_seconds(launcher, leaver):
    """Rank 0 takes the job's store with it."""
    status, output = launcher.run(*launcher.placewise(3), "leaving.py", leaver, seconds=PROMPTLY)
    assert status != 0
    assert f"rank {leaver}  is gone, after all_reduce of 1 float32 at leaving.py:" in output
    rows = re.findall(rf"rank \d  waits for rank {leaver} in all_reduce .* leaving.py:", output)
    assert len(set(rows)) >= 1 + bool(leaver), output


@pytest.mark.slow
def test_the_manuals_script_trains_and_its_mistake_is_explained_as_shown(launcher, tmp_path):
    page = (Path(__file__).parents[2] / "docs/multi-gpu.md").read_text(encoding="utf-8")
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    script = tmp_path / "train.py"
    script.write_text(blocks["python"])
    status, output = launcher.torchrun(2, script, cwd=tmp_path)
    assert status == 0, output

    script.write_text(blocks["python"].replace(", device=world.device)", ")"))
    status, output = launcher.torchrun(2, script, cwd=tmp_path)
    assert status != 0
    for line in blocks["text"].splitlines():
        assert line in output
