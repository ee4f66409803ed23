"""What SLURM's variables say about a job step. Their meanings are those of srun(1)."""

import os
import re
from collections.abc import Mapping

# Ids from here up mark the batch script, the interactive shell and other steps with no peers.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def is_task(environ: Mapping[str, str]) -> bool:
    """Whether `srun` started this process as a task. Scripts and shells have its variables too."""
    step = environ.get("SLURM_STEP_ID", "")
    is_step = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
    return is_step and "SLURM_STEP_NUM_TASKS" in environ and not _is_typed_at_a_prompt(environ)


def _is_typed_at_a_prompt(environ: Mapping[str, str]) -> bool:
    """Whether the task is the shell of `srun -n 4 --pty bash`, whose other tasks run no program.

    Variables cannot tell, since each `srun` from that shell inherits SLURM_PTY_PORT. But only
    `--pty` gives task 0 a terminal, and only an interactive shell starts new process groups.
    """
    if "SLURM_PTY_PORT" not in environ or environ.get("SLURM_PROCID") != "0":
        return False
    task = environ.get("SLURM_TASK_PID", "self")
    has_terminal = os.path.realpath(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    return has_terminal and str(os.getpgrp()) != task


def first_host(nodes: str) -> str:
    """The first host of a list such as `r[1-2]n[01-04],login`."""
    host = re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes.strip()).split(",")[0]
    if not re.fullmatch(r"[\w.-]+", host):
        raise ValueError(f"SLURM_STEP_NODELIST={nodes!r} names no first host. Set MASTER_ADDR.")
    return host


def tasks_on_this_node(environ: Mapping[str, str]) -> int | None:
    """From a list such as `4(x2),3`, which means four tasks on two nodes and three on the last."""
    counts: list[int] = []
    listed = environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):
        counts += [int(tasks)] * int(nodes or 1)
    node = environ.get("SLURM_NODEID", "")
    if node.isdecimal() and int(node) < len(counts):
        return counts[int(node)]
    return counts[0] if len(set(counts)) == 1 else None
