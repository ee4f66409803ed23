"""The process that runs probes: `python -m placewise._verify.worker JOB FILE`.

It appends lines of JSON to the file, which outlive a crash: `[name, null]` before each probe, and
`[name, answer]` after it. It ends with status 0 only if it has asked every probe of the job.
"""

import contextlib
import faulthandler
import json
import sys
from fnmatch import fnmatchcase
from typing import Any, TextIO

import torch

from .answers import answer, needs_recording, probes_of

_SECONDS_PER_PROBE = 120


def _describe_machine() -> dict[str, Any]:
    gpus = torch.cuda.device_count() if torch.version.cuda and torch.cuda.is_available() else 0
    return {
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "gpus": gpus,
        "name": torch.cuda.get_device_name(0) if gpus else None,
        "capability": torch.cuda.get_device_capability(0) if gpus else None,
    }


def _gpus(simulated: dict[str, Any] | None, topic: str) -> contextlib.AbstractContextManager[Any]:
    if simulated is None:
        return contextlib.nullcontext()
    from placewise._sim.simulation import simulate

    return simulate(**simulated, record=needs_recording(topic))


def _ask(job: dict[str, Any], file: TextIO) -> None:
    for name, probe in probes_of(job["topic"]).items():
        if name in job["done"] or not any(fnmatchcase(name, each) for each in job["patterns"]):
            continue
        print(json.dumps([name, None]), file=file, flush=True)
        faulthandler.dump_traceback_later(_SECONDS_PER_PROBE, exit=True)
        with _gpus(job["simulated"], job["topic"]):
            print(json.dumps([name, answer(probe)]), file=file, flush=True)
            # After a device-side assert this raises, and a new process takes the other probes.
            torch.cuda.synchronize()
    faulthandler.cancel_dump_traceback_later()


def main(job_path: str, answers_path: str) -> None:
    with open(job_path, encoding="utf-8") as file:
        job = json.load(file)
    with open(answers_path, "a", encoding="utf-8") as file:
        if job is None:
            print(json.dumps(_describe_machine()), file=file)
        else:
            _ask(job, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
