"""The process that runs probes: `python -m placewise._verify.worker JOB FILE`.

It appends lines of JSON to the file, which outlive a crash: `[name, null]` before each probe, and
`[name, answer]` after it. It ends with status 0 only if it has asked every probe of the job.
"""

import contextlib
import faulthandler
import json
import platform
import sys
from fnmatch import fnmatchcase
from typing import Any, TextIO

import torch

from .answers import answer, needs_recording, probes_of

_SECONDS_PER_PROBE = 120


def _describe_machine() -> dict[str, Any]:
    if torch.backends.mps.is_built():
        gpus = int(torch.backends.mps.is_available())
        name = f"{torch.backends.mps.get_name()}, macOS {platform.mac_ver()[0]}" if gpus else None
        return {"torch": str(torch.__version__), "gpus": gpus, "name": name, "device": "mps"}
    gpus = torch.cuda.device_count() if torch.version.cuda and torch.cuda.is_available() else 0
    return {
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "gpus": gpus,
        "name": torch.cuda.get_device_name(0) if gpus else None,
        "capability": torch.cuda.get_device_capability(0) if gpus else None,
        "device": "cuda" if torch.version.cuda else None,
    }


def _gpus(job: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    if job["simulated"] is None:
        return contextlib.nullcontext()
    from placewise._sim.simulation import simulate

    record = needs_recording(job["topic"], job["device"])
    return simulate(**job["simulated"], device=job["device"], record=record)


def _ask(job: dict[str, Any], file: TextIO) -> None:
    for name, probe in probes_of(job["topic"], job["device"]).items():
        if name in job["done"] or not any(fnmatchcase(name, each) for each in job["patterns"]):
            continue
        print(json.dumps([name, None]), file=file, flush=True)
        faulthandler.dump_traceback_later(_SECONDS_PER_PROBE, exit=True)
        with _gpus(job):
            print(json.dumps([name, answer(probe)]), file=file, flush=True)
            # After a device-side assert this raises, and a new process takes the other probes.
            torch.accelerator.synchronize()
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
