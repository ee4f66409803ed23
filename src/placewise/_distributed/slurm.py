"""What SLURM's variables say about a job step. Their meanings are those of srun(1)."""

import re
from collections.abc import Mapping

# Ids from here up mark the batch script, the interactive shell and other steps with no peers.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def is_task(environ: Mapping[str, str]) -> bool:
    """Whether `srun` started this process as a task. Scripts and shells have its variables too."""
    step = environ.get("SLURM_STEP_ID", "")
    return (
        "SLURM_STEP_NUM_TASKS" in environ
        and "SLURM_PTY_PORT" not in environ
        and step.isdecimal()
        and int(step) < _FIRST_SPECIAL_STEP
    )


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
