import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

JOBS = Path(__file__).with_name("jobs")


class Launcher:
    """Runs commands under `placewise run`, on loopback, each in a session of its own."""

    def free_port(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return str(probe.getsockname()[1])

    def placewise(self, gpus):
        return [sys.executable, "-m", "placewise", "run", f"--gpus={gpus}"]

    def torchrun(self, ranks, script, *arguments, **options):
        meeting = ["--master-addr=127.0.0.1", f"--master-port={self.free_port()}"]
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting]
        return self.run(*self.placewise(ranks), *launcher, JOBS / script, *arguments, **options)

    def run(self, *command, seconds=240, cwd=JOBS, **variables):
        """The exit status and the output.

        Every descendant holds the pipe, so its closing in time shows that none is left behind.
        """
        environment = {
            **os.environ,
            "OMP_NUM_THREADS": "1",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": self.free_port(),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            **variables,
        }
        with subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                output, _ = process.communicate(timeout=seconds)
            except BaseException:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)
                raise
        return process.returncode, output


@pytest.fixture(scope="session")
def launcher():
    if sys.platform == "win32":
        pytest.skip("the jobs are started and stopped as POSIX sessions")
    return Launcher()
