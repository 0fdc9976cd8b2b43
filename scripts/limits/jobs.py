"""Runs the command, alone or as a server with a client, and measures it."""

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from http.client import HTTPException
from pathlib import Path

HOST = "127.0.0.1"
Reply = tuple[int, str]
Client = Callable[[int], Reply]


@dataclass
class Outcome:
    status: int
    text: str
    seconds: float
    bytes: int

    def __str__(self) -> str:
        status = signal.Signals(-self.status).name if self.status < 0 else self.status
        return f"{status}: {' '.join(self.text.split())[-300:]}"


@dataclass
class Job:
    """With a `client`, the command listens, and the status and text are those that the client gets.
    That is a function of the port, or a second command in which `{}` stands for the address."""

    command: str
    client: Client | str | None = None
    variables: dict[str, str] = field(default_factory=dict)
    # A refusal that comes only after the work to be measured.
    may_end_with: str | None = None

    def is_done(self, outcome: Outcome) -> bool:
        return outcome.status in (0, 200) or bool(
            self.may_end_with and self.may_end_with in outcome.text
        )


@dataclass
class Runner:
    hetr: Path
    cache: Path

    def run(self, job: Job, folder: Path) -> Outcome:
        words = job.command.split() + (["--listen", f"{HOST}:0"] if job.client else [])
        (folder / "command").write_text(shlex.join([str(self.hetr), *words]) + "\n")
        variables = {name: own for name, own in os.environ.items() if not name.startswith("HETR_")}
        # Nothing may reach another host, even if a refusal fails to come.
        variables |= {"HETR_CACHE": str(self.cache), "HF_HUB_OFFLINE": "1", "HETR_RSH": "false"}
        with tempfile.NamedTemporaryFile("r") as report:
            meter = [sys.executable, "-IS", str(Path(__file__).with_name("meter.py")), report.name]
            with subprocess.Popen(
                [*meter, str(self.hetr), *words],
                cwd=folder,
                env=variables | job.variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            ) as process:
                text, reply = "", None
                for line in process.stdout or []:
                    text = text[-4000:] + line
                    if job.client and not reply and (port := re.search(rf"{HOST}:(\d+)", line)):
                        try:
                            reply = self.call(job, int(port[1]), folder)
                        finally:
                            process.terminate()
            status, seconds, peak = report.read().split()
        ending = reply if reply and int(status) >= 0 else (int(status), text)
        return Outcome(*ending, float(seconds), int(peak))

    def call(self, job: Job, port: int, folder: Path) -> Reply:
        if callable(job.client):
            try:
                return job.client(port)
            except (OSError, HTTPException) as error:
                return 1, repr(error)
        command = str(job.client).format(f"{HOST}:{port}")
        outcome = self.run(Job(command, variables=job.variables), folder)
        return outcome.status, outcome.text
