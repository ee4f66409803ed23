"""Devices for tests. Those that need GPUs skip without them, and run on real or simulated ones."""

import os
import re

import pytest
import torch
from hypothesis import settings

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

_STEERING = re.compile(
    r"PLACEWISE_(.+_)?DEVICE|(LOCAL_)?(RANK|WORLD_SIZE)"
    r"|(MASTER|SLURM|OMPI|PMIX?|MV2|MVP)_.+|MPI_LOCAL.+"
)


def _gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPU{'s' * (count > 1)}: try --simulate-gpus=2")
    return [torch.device("cuda", index) for index in range(count)]


@pytest.fixture
def gpu():
    return _gpus(1)[0]


@pytest.fixture
def two_gpus():
    gpus = _gpus(2)
    before = torch.cuda.current_device()
    yield gpus
    torch.cuda.set_device(before)


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    """The CPU, then a GPU."""
    return torch.device("cpu") if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture(params=["meta", "gpu"])
def elsewhere(request):
    """A device other than the CPU, for tests that read no values there."""
    return torch.device("meta") if request.param == "meta" else request.getfixturevalue("gpu")


@pytest.fixture
def no_accelerator():
    if torch.cuda.is_available() or torch.accelerator.is_available():
        pytest.skip("needs a machine with no accelerator")


@pytest.fixture
def environ(monkeypatch):
    """Clears the variables that steer placewise, and gives a function that sets some."""
    for name in list(os.environ):
        if _STEERING.fullmatch(name):
            monkeypatch.delenv(name)

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables
