"""A real machine's answers, their file, and where the simulator departs from them."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

VERSION = 1


class RecordError(Exception):
    """The file is no record that this placewise can read."""


@dataclass(frozen=True)
class Machine:
    torch: str
    cuda: str
    gpus: int
    name: str
    capability: tuple[int, int]

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Machine":
        major, minor = map(int, data["capability"])
        if (gpus := int(data["gpus"])) < 1:
            raise ValueError("it has no GPU")
        return cls(str(data["torch"]), str(data["cuda"]), gpus, str(data["name"]), (major, minor))

    def __str__(self) -> str:
        return f"{self.gpus} x {self.name}, torch {self.torch}, CUDA {self.cuda}"


class Difference(NamedTuple):
    probe: str
    real: str
    simulated: str


@dataclass(frozen=True)
class Record:
    machine: Machine
    answers: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> "Record":
        try:
            data = json.loads(path.read_bytes())
            if data["version"] != VERSION:
                raise RecordError(
                    f"{path} has format version {data['version']}, and this placewise reads "
                    f"version {VERSION}; replay it with the release that wrote it"
                )
            answers = {name: str(answer) for name, answer in data["answers"].items()}
            return cls(Machine.from_json(data["machine"]), answers)
        except OSError as error:
            raise RecordError(f"cannot read {path}: {error.strerror}") from None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise RecordError(f"{path} is not a record of `placewise verify`: {error!r}") from None

    def write(self, path: Path) -> None:
        draft = path.with_name(f".{path.name}.draft")
        try:
            text = json.dumps({"version": VERSION, **asdict(self)}, indent=1)
            draft.write_text(f"{text}\n", encoding="utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def comparable(self, simulated: dict[str, str]) -> list[str]:
        """The probes that both sides have answered."""
        return [
            name
            for name, answer in simulated.items()
            if not (_is_skip(answer) or _is_skip(self.answers.get(name, "skipped")))
        ]

    def differences(self, simulated: dict[str, str]) -> list[Difference]:
        return [
            Difference(name, self.answers[name], simulated[name])
            for name in self.comparable(simulated)
            if self.answers[name] != simulated[name]
        ]


def _is_skip(answer: str) -> bool:
    return answer.startswith("skipped")
