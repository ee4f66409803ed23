"""A whole program or test run, simulated or audited, with one report for all of its processes.

`placewise run` imports this module before it turns into the program, so the rest loads on demand.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from placewise._options import Options

if TYPE_CHECKING:
    from .run import Run

# These would start real jobs, on machines where nothing is simulated and no file is protected.
SCHEDULERS = ("srun", "sbatch", "salloc", "qsub", "bsub")
SCHEDULERS_WAY_OUT = "would start a real job. Give the line that it runs, with --ranks N"


def with_checked_files(options: Options) -> Options:
    """Absolute paths, since the program may change folder. `ValueError` if one cannot be used."""
    if not (options.reports or options.baseline):
        return options
    from placewise._audit import baseline
    from placewise._report import output

    reports = tuple(map(output.checked, options.reports))
    known = options.baseline and baseline.checked(options.baseline, options.update_baseline)
    if known in reports:
        raise ValueError(f"{options.baseline!r} cannot be both the baseline and a report")
    return replace(options, reports=reports, baseline=known)


def start_run(options: Options) -> "Run":
    if options.audit:
        from .audit import AuditRun

        return AuditRun(options)
    from .run import SimulationRun

    return SimulationRun(options)
