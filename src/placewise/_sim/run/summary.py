"""The words that open and close a simulated run, in the shell and in pytest."""

from placewise._sim.children.outcome import Outcome
from placewise._sim.options import Options


def first_line(options: Options) -> str:
    gpus = _count(options.gpus, f"simulated {options.model} GPU")
    return f"placewise: {gpus}; everything is computed on the CPU"


def closing_lines(outcome: Outcome, tests: int | None = None) -> list[str]:
    """The end of a run's output. The last line says what the run proves."""
    operations = _count(outcome.operations, "operation")
    if not outcome.operations:
        verdict = "warning: no operation used a simulated GPU, so nothing was checked"
    elif tests is None:
        verdict = f"{operations} used a simulated GPU"
    elif tests:
        verdict = f"{operations} and {_count(tests, 'test')} used a simulated GPU"
    else:
        verdict = f"warning: no test used a simulated GPU, only {operations} outside the tests"
    if outcome.not_simulated:
        messages = " | ".join(text.partition("\n")[0] for text in outcome.not_simulated)
        verdict += f"; NotSimulatedError was raised and caught: {messages}"
    return [f"placewise: {verdict}"]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
