"""How much CPU the commands take to start, beside a Python that only imports click."""

import os
import resource
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import median

from bench.harness.stand_in_api import stand_in_api
from bench.harness.testbed import Figure
from hawser.core.link.protocol import CaptureStatus
from hawser.core.operator.operating import Status

_RUNS = 15
_PROGRAMS = Path(sys.executable).parent
# Each command, and the most that it may take as a multiple of the peer's time.
_TARGETS = {"hawser --help": 2, "hawser status": 4, "hawser-ship --help": 2}


def _cpu_seconds(command: list[str], variables: Mapping[str, str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([_PROGRAMS / command[0], *command[1:]], env=variables, stdout=subprocess.DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def startup(folder: Path) -> Iterator[Figure]:
    commands = [["python", "-c", "import click"], *map(str.split, _TARGETS)]
    status = Status(shore=CaptureStatus(), nodes=[], flows=[]).model_dump_json()
    with stand_in_api(folder, {"/v1/status?problems=false": (200, status)}) as variables:
        variables = os.environ | variables | {"PYTHONDONTWRITEBYTECODE": ""}
        # The commands alternate, so that a change in the machine's load reaches all of them.
        rounds = [[_cpu_seconds(command, variables) for command in commands] for _ in range(_RUNS)]
    peer, *medians = map(median, zip(*rounds, strict=True))
    for (name, most), seconds in zip(_TARGETS.items(), medians, strict=True):
        yield Figure(
            f"The CPU of `{name}`",
            f"{seconds:.2f} s, {seconds / peer:.1f} times as much",
            f"importing click: {peer:.2f} s",
            f"at most {most} times",
            seconds <= most * peer,
        )
