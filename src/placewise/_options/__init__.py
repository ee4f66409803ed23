"""What a run is asked to do. The fields of `Options` are the one table of options.

It makes the flags of the commands and of pytest, the ini keys, and the table in the manual.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

from .models import MODELS, model_key, size_in_bytes

DEVICE_TYPES = ("cuda", "mps")
SIMULATION, AUDIT = "simulation", "audit"  # the modes of a run
_APPLE, _APPLE_MEMORY = "Apple", 16 << 30
_MOST_GPUS = 64  # C10_COMPILE_TIME_MAX_GPUS

_Value = TypeVar("_Value")


class Option(NamedTuple):
    """One without a `metavar` is a switch, which turns its default round."""

    flag: str  # of `placewise run`
    help: str
    metavar: str = ""
    parse: Callable[[Any], Any] = bool
    modes: tuple[str, ...] = (SIMULATION,)
    inherited: bool = True  # by child processes, and by a pytest among them
    in_ini: bool = True

    @property
    def pytest_flag(self) -> str:
        if self.flag.startswith("--audit"):
            return "--audit-devices" if self.flag == "--audit" else self.flag
        return f"--simulate-{self.flag[2:]}"

    @property
    def ini_key(self) -> str:
        return self.pytest_flag[2:].replace("-", "_")


def _option(default: _Value, *row: Any, **more: Any) -> _Value:
    return field(default=default, metadata={"option": Option(*row, **more)})


def _audit_option(default: _Value, *row: Any, **more: Any) -> _Value:
    return _option(default, *row, modes=(AUDIT,), inherited=False, **more)


def device_type(device: object) -> str:
    """The back end that a name such as `"MPS"` or `"cuda:0"`, or a `torch.device`, means."""
    name = str(device).strip().lower().removesuffix(":0")
    if name not in DEVICE_TYPES:
        raise ValueError(
            f"cannot simulate the device {device!r}; choose 'cuda' (NVIDIA) or 'mps' (Apple)"
        )
    return name


def words(names: object) -> list[str]:
    """Names may be given in a list, and with commas or spaces between them."""
    texts = names if isinstance(names, list | tuple) else [names]
    return [word for text in texts for word in re.findall(r"[^\s,]+", str(text))]


def _device_types(devices: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(device_type, words(devices) or [""])))


def _whole_number(name: str, most: int | None = None) -> Callable[[Any], int]:
    def parse(number: Any) -> int:
        if isinstance(number, bool) or not isinstance(number, int):
            hint = "; as a decorator, write @simulate()" if callable(number) else ""
            raise TypeError(f"{name} must be a whole number, not {number!r}{hint}")
        if not 1 <= number <= (most or number):
            allowed = f"from 1 to {most}" if most else "1 or more"
            raise ValueError(f"{name} must be {allowed}, not {number}")
        return number

    return parse


def _model(model: str) -> str:
    return _APPLE if str(model).strip().lower() == _APPLE.lower() else model_key(model)


def _packages(names: Iterable[str]) -> tuple[str, ...]:
    if not hasattr(os, "fork"):
        raise ValueError("the audit forks, which Windows cannot; run it on Linux or macOS")
    if not words(names):
        raise ValueError("name the package to audit, as you would import it")
    return tuple(dict.fromkeys(map(_import_name, words(names))))


def _import_name(word: str) -> str:
    """People also give the package's folder or file, or the name that pip knows it by."""
    parts = [part for part in word.removesuffix(".py").split("/") if part not in ("", ".")]
    start = len(parts) - 1
    while start > 0:
        above = os.path.normpath(os.path.join(word, *[".."] * (len(parts) - start)))
        if not os.path.exists(os.path.join(above, "__init__.py")):
            break
        start -= 1
    name = ".".join(parts[start:]).replace("-", "_")
    if not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"{word!r} is not the name of a package; give it as you would import it")
    if name.partition(".")[0] in ("torch", "placewise"):
        raise ValueError(f"{name} runs the audit, and cannot be audited; name your own package")
    return name


_BOTH = SIMULATION, AUDIT


@dataclass(frozen=True)
class Options:
    """Build these with `checked`. For CUDA, `model` is a key of `MODELS`. `memory` is in bytes."""

    # fmt: off
    devices: tuple[str, ...] = _option(
        ("cuda",), "--device", "cuda (the default), or mps for a Mac's GPU",
        "TYPE", _device_types, _BOTH,
    )
    gpus: int = _option(
        1, "--gpus", "how many GPUs there are (default: 1)", "N", _whole_number("gpus", _MOST_GPUS)
    )
    model: str = _option(
        "A100", "--model", "which NVIDIA GPU, such as T4 or H100 (default: A100)",
        "NAME", _model, _BOTH,
    )
    memory: int = _option(
        0, "--memory", "each GPU's memory, such as 16GiB (default: the model's)",
        "SIZE", size_in_bytes,
    )
    keep_going: bool = _option(
        False, "--keep-going", "go on after a misplaced tensor, list every mistake, and then fail"
    )
    races: bool = _option(True, "--no-races", "do not look for races between streams")
    strict: bool = _option(
        False, "--strict", "where a GPU is free to choose, choose what exposes a bug"
    )
    flash_attn: bool = _option(False, "--flash-attn", "stand in for the package flash_attn")
    record: bool = _option(False, "--record", "follow transfers, waits and memory, and list them")
    values: bool = _option(
        True, "--no-values", "keep no values in large tensors, so that a job of any size runs"
    )
    ranks: int | None = _option(
        None, "--ranks", "play rank 0 of N, with no other process and no values",
        "N", _whole_number("ranks"),
    )
    reports: tuple[str, ...] = _option(
        (), "--report", "record, and write a .html or .json report (repeatable)",
        "FILE", tuple, _BOTH, inherited=False,
    )
    fail_if_unused: bool = _option(
        False, "--fail-if-unused", "fail if no operation used a simulated GPU", inherited=False
    )
    audit: tuple[str, ...] = _audit_option(
        (), "--audit", "run on the CPU, and replay calls into this package on a GPU (repeatable)",
        "PACKAGE", _packages,
    )
    baseline: str = _audit_option(
        "", "--audit-baseline", "a file of known findings, which do not fail the run", "FILE", str
    )
    update_baseline: bool = _audit_option(
        False, "--audit-update-baseline", "write the findings to that file", in_ini=False
    )
    thorough: bool = _audit_option(
        False, "--audit-thorough", "replay every kind of argument, and long calls to their end"
    )
    fix: bool = _audit_option(
        False, "--audit-fix", "apply the diffs that are shown under the findings", in_ini=False
    )
    # fmt: on
    given: tuple[str, ...] = ()  # the names of those that were asked for, not filled in

    @property
    def device(self) -> str:
        """The back end, by its device type. Only an audit has more than one."""
        return self.devices[0]

    @classmethod
    def checked(cls, sources: Mapping[str, str] = {}, /, **given: Any) -> "Options":
        """`None` stands for the default. `sources` has the flags and keys that errors name."""
        values: dict[str, Any] = {}
        try:
            for name, value in given.items():
                if value is not None:
                    values[name] = TABLE[name].parse(value)
            asked = cls(**values, given=tuple(values))
            if conflict := asked._conflict():
                name, why = conflict
                raise ValueError(why)
        except (TypeError, ValueError) as error:
            if name in sources:
                raise ValueError(f"{sources[name]}: {error}") from None
            raise
        on_mac = "cuda" not in asked.devices
        has_values = asked.values and asked.ranks is None
        wants_record = asked.memory or asked.reports or not has_values
        implied = {
            "model": _APPLE if on_mac else asked.model,
            "memory": asked.memory or (_APPLE_MEMORY if on_mac else MODELS[asked.model].memory),
            "values": has_values,
            "record": asked.record or bool(wants_record and not asked.audit),
        }
        return cls(**{**vars(asked), **implied})

    def _conflict(self) -> tuple[str, str] | None:
        """An option that does not go with the others, and why."""
        if self.devices[1:] and not self.audit:
            return "devices", "torch has one accelerator, so choose either cuda or mps for a run"
        if self.update_baseline and not self.baseline:
            return "update_baseline", "name the baseline to update, with --audit-baseline=FILE"
        if "cuda" in self.devices:
            return ("model", "Apple's GPU is the device mps") if self.model == _APPLE else None
        if self.gpus != 1:
            return "gpus", f"a Mac has one GPU, not {self.gpus}; leave the number out for mps"
        if "model" in self.given and self.model != _APPLE:
            return "model", f"the model {self.model!r} has no meaning on mps; leave the model out"
        if self.ranks:
            return "ranks", "torch.distributed has no back end for mps; leave the ranks out"
        return None

    def machines(self) -> list["Options"]:
        """The machine on which an audit replays calls, for each device type."""
        two_gpus = {"gpus": 2, "model": self.model}
        return [
            Options.checked(devices=name, **(two_gpus if name == "cuda" else {}))
            for name in self.devices
        ]

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str) -> "Options":
        values = json.loads(text).items()
        return cls(**{name: tuple(v) if isinstance(v, list) else v for name, v in values})  # type: ignore[arg-type]


TABLE: dict[str, Option] = {
    each.name: each.metadata["option"] for each in fields(Options) if each.metadata
}
