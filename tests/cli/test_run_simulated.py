"""What `placewise run` simulates, in which processes, and what its last line counts."""

import multiprocessing
import re

import pytest

needs_fork = pytest.mark.skipif(
    "fork" not in multiprocessing.get_all_start_methods(), reason="needs fork"
)


def operations(ended):
    assert ended.returncode == 0, ended.stderr
    return int(re.match(r"placewise: (\d+) operations? used", ended.stderr.splitlines()[-1])[1])


def test_the_gpus_last_from_the_import_of_torch_to_the_very_end(placewise_run):
    program = """
import atexit, os, threading
os.environ.update(OMP_NUM_THREADS="2", MKL_NUM_THREADS="2", CUDA_VISIBLE_DEVICES="0,2")
def show(when): print(when, torch.ones(1, device="cuda:1").device)
atexit.register(show, "handler")
import torch
print(torch.get_num_threads(), torch.cuda.device_count(), torch.cuda.get_device_name())
print(torch.cuda.get_device_properties(0).total_memory, type(torch.__loader__).__name__)
threading.Thread(target=lambda: (threading.main_thread().join(), show("thread"))).start()
"""
    ended = placewise_run("--gpus", 3, "--model", "t4", "--memory", "1GiB", "-c", program)
    assert ended.stdout.splitlines() == [
        f"{min(2, multiprocessing.cpu_count())} 2 Tesla T4",
        f"{1 << 30} SourceFileLoader",
        "thread cuda:1",
        "handler cuda:1",
    ]
    assert ended.stderr.startswith("placewise: 3 simulated T4 GPUs;")
    assert operations(ended) >= 2


def test_a_finalizer_may_use_torch_while_python_shuts_down(placewise_run):
    program = """
import torch
class Model:
    def __del__(self):
        with torch.no_grad():
            torch.cuda.synchronize()
            print(self.weight.device)
model = Model()
model.weight = torch.ones(1, device="cuda")
"""
    ended = placewise_run("-c", program)
    assert (ended.stdout, operations(ended)) == ("cuda:0\n", 1)


def test_the_main_thread_has_the_gpus_when_another_imported_torch(placewise_run):
    program = """
import threading
thread = threading.Thread(target=__import__, args=["torch"]); thread.start(); thread.join()
import torch
print(torch.ones(1, device="cuda").device)
"""
    assert placewise_run("-c", program).stdout == "cuda:0\n"


def test_a_program_may_reach_torch_through_placewise_and_simulate_by_itself(placewise_run):
    program = """
from placewise import simulate
import torch
with simulate(gpus=3):
    print(torch.ones(1, device="cuda:2").device)
print(torch.cuda.device_count())
"""
    ended = placewise_run("-c", program)
    assert ended.stdout == "cuda:2\n1\n"
    assert operations(ended) == 1


def test_swallowed_errors_are_listed_and_a_fatal_one_is_not(placewise_run):
    program = """
from placewise._sim.core.machine import not_simulated
for _ in range(2):
    try: raise not_simulated("this")
    except RuntimeError: pass
raise not_simulated("that")
"""
    ended = placewise_run("-c", program)
    assert ended.returncode == 1
    assert ended.stderr.endswith("was raised and caught: placewise cannot simulate this.\n")


WORK = """
import multiprocessing, os, subprocess, sys
import torch

class Job:
    def __init__(self, count): self.count = count
    def __call__(self):
        for _ in range(self.count): torch.ones(1, device="cuda:1")
"""


@needs_fork
def test_forked_children_are_counted_once_however_they_leave(placewise_run):
    program = f"""{WORK}
forks = multiprocessing.get_context("fork")
child = forks.Process(target=Job(1000)); child.start(); child.join()
with forks.Pool(1) as pool: pool.apply(Job(100))
if not os.fork(): Job(10)(); sys.exit()
os.wait()
Job(1)()
if not os.fork(): os._exit(0)
os.wait()
"""
    ended = placewise_run("--gpus", 2, "-c", program)
    assert operations(ended) == 1111
    assert ended.stderr.count("placewise: ") == 2


def test_spawned_children_inherit_the_gpus_and_are_counted(placewise_run, write):
    program = f"""{WORK}
LATE = "import atexit; atexit.register(lambda: work.Job(10)()); import work"
if __name__ == "__main__":
    env = dict(os.environ, PYTHONPATH=".")
    with subprocess.Popen([sys.executable, "-c", LATE], env=env):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(Job(100))
"""
    assert operations(placewise_run("--gpus", 2, write("work.py", program))) == 110


@pytest.mark.slow
def test_the_ranks_of_torchrun_are_counted(placewise_run, write):
    rank = write("rank.py", f"{WORK}\nJob(10 ** int(os.environ['RANK']))()")
    torchrun = "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    assert operations(placewise_run("--gpus", 2, *torchrun, "--master-port=29617", rank)) == 11
