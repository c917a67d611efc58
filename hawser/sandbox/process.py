"""A server as a child process that outlives the command that started it."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from hawser.core.base.errors import HawserError

_START_SECONDS = 240
_STOP_SECONDS = 30
_TAIL_LINES = 25


@dataclass(frozen=True)
class Launch:
    command: Sequence[str | Path]
    ready: str
    """What it logs once it serves."""
    variables: Mapping[str, str] = field(default_factory=dict)


def environment(variables: Mapping[str, str] | None = None) -> dict[str, str]:
    """The caller's settings and proxies must not reach the sandbox's processes, nor its language their logs."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("HAWSER_", "PG", "TEMPORAL_"))
    }
    return inherited | {"LC_ALL": "C.UTF-8", "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"} | dict(variables or {})


class Process:
    def __init__(self, sandbox: Path, name: str) -> None:
        self.name = name
        self.folder = sandbox / name
        self.log = self.folder / "log"
        self._pid_file = self.folder / "pid"

    def find(self) -> psutil.Process | None:
        with suppress(FileNotFoundError, ValueError, psutil.Error):
            pid, started = self._pid_file.read_text().split()
            found = psutil.Process(int(pid))
            # After a reboot the number may be another process's.
            if _start_ticks(found.pid) == started and found.status() != psutil.STATUS_ZOMBIE:
                return found
        return None

    def peak_memory_bytes(self) -> int:
        status = Path(f"/proc/{self._pid_file.read_text().split()[0]}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10

    def prepare(self, command: Sequence[str | Path]) -> None:
        """Runs a set-up step to its end."""
        with self.log.open("ab") as log:
            if subprocess.call(
                command, cwd=self.folder, env=environment(), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            ):
                raise self._failure("could not be set up")

    def start(self, launch: Launch) -> None:
        with self.log.open("ab") as log, self.log.open("rb") as reader:
            reader.seek(0, os.SEEK_END)
            child = subprocess.Popen(
                launch.command,
                cwd=self.folder,
                env=environment(launch.variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            self._pid_file.write_text(f"{child.pid} {_start_ticks(child.pid)}")
            threading.Thread(target=child.wait, daemon=True).start()
            deadline, written = time.monotonic() + _START_SECONDS, b""
            while launch.ready.encode() not in (written := written[-1000:] + reader.read()):
                if child.returncode is not None:
                    raise self._failure(f"exited with status {child.returncode}")
                if time.monotonic() > deadline:
                    self.stop(signal.SIGKILL)
                    raise self._failure(f"did not serve within {_START_SECONDS} s")
                time.sleep(0.05)

    def stop(self, how: signal.Signals) -> None:
        if not (found := self.find()):
            return
        with suppress(psutil.NoSuchProcess):
            family = [found, *found.children(recursive=True)]
            found.send_signal(how)
            found.resume()
            deadline = time.monotonic() + (0 if how == signal.SIGKILL else _STOP_SECONDS)
            while family := [member for member in family if _alive(member)]:
                for member in family if time.monotonic() > deadline else ():
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
                time.sleep(0.02)

    def _failure(self, what: str) -> HawserError:
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - 20_000))
            lines = log.read().decode(errors="replace").expandtabs(4).splitlines()
        # Java's stack frames would push the cause out of sight.
        tail = [line[:400] for line in lines if not line.startswith("    at ")][-_TAIL_LINES:]
        return HawserError("\n".join([f"{self.name} {what}. The end of {self.log}:", *tail]))


def _start_ticks(pid: int) -> str:
    """Unlike a time of day, this does not move when the clock is set."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]


def _alive(process: psutil.Process) -> bool:
    """A zombie's other threads may still hold its ports and files."""
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False
