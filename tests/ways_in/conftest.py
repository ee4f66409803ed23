import subprocess
import sys
import textwrap

import pytest

from placewise._sim.processes.children import unsimulated_environment


@pytest.fixture
def write(tmp_path):
    def write_file(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    return write_file


@pytest.fixture
def environment(tmp_path):
    """For a Python outside any simulation that these tests run in, with its own TMPDIR."""
    (tmp_path / "tmp").mkdir()
    dropped = ("PYTHONPATH", "PYTHONUNBUFFERED", "CUDA_VISIBLE_DEVICES", "PYTEST_")
    kept = {k: v for k, v in unsimulated_environment().items() if not k.startswith(dropped)}
    return {**kept, "TMPDIR": str(tmp_path / "tmp"), "OMP_NUM_THREADS": "1", "COLUMNS": "200"}


@pytest.fixture
def python(tmp_path, environment):
    def run(*arguments, stdin="", stderr=subprocess.PIPE, **variables):
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=tmp_path,
            env={**environment, **variables},
            input=stdin,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            timeout=300,
        )

    return run


@pytest.fixture
def placewise_run(python):
    return lambda *arguments, **options: python("-m", "placewise", "run", *arguments, **options)
