import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import placewise

JOB = Path(__file__).with_name("job.py")
WAYS = ["ddp", "fsdp", "tensor_parallel", "both"]


def test_one_process_is_rank_0_of_many(environ):
    with placewise.simulate(ranks=64) as simulation:
        dist.init_process_group("nccl")
        try:
            assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (0, 64, "nccl")
            names = [None] * 64
            dist.all_gather_object(names, "mine")
            assert names == ["mine"] * 64
            total = torch.full((), 5, device="cuda")
            dist.all_reduce(total)
            dist.barrier(device_ids=[0])
            assert total.item() == 5
            with pytest.raises(RuntimeError, match="No backend type associated with device type"):
                dist.all_reduce(torch.ones(1))
        finally:
            dist.destroy_process_group()
    assert [entry.source for entry in simulation.report().unknown_reads] == [
        "assert total.item() == 5"
    ]
    assert "WORLD_SIZE" not in os.environ


def test_a_launcher_or_a_script_that_disagrees_is_refused(environ):
    with placewise.simulate(ranks=8), pytest.raises(RuntimeError, match="as rank 0 of 2"):
        dist.init_process_group("nccl", rank=0, world_size=2)
    environ(RANK=1, WORLD_SIZE=8)
    with pytest.raises(RuntimeError, match="no launcher"):
        placewise.simulate(ranks=8).start()
    assert "LOCAL_RANK" not in os.environ


@pytest.mark.slow
def test_one_rank_has_the_peak_of_the_real_job_of_four(placewise_run, tmp_path):
    alone = placewise_run("--ranks", 4, "--report", "memory.html", JOB, *WAYS)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=4", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    real = placewise_run("--gpus", 4, "--memory", "40GiB", *launcher, JOB, *WAYS)
    assert (alone.returncode, real.returncode) == (0, 0), alone.stderr + real.stderr
    assert json.loads(alone.stdout) == json.loads(real.stdout)
    assert "as rank 0 of 4" in alone.stderr
    page = (tmp_path / "memory.html").read_text()
    assert all(words in page for words in ("optimizer state", "GiB left", "NCCL's buffers"))
