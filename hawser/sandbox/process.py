"""Runs a server as a child process that outlives the command that started it."""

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
class LaunchSpec:
    """How to start a server, and how to tell that it is ready."""

    command: Sequence[str | Path]
    ready: str
    """Text that the server logs once it is ready."""
    variables: Mapping[str, str] = field(default_factory=dict)


def child_environment(variables: Mapping[str, str] | None = None) -> dict[str, str]:
    """Returns the environment for a sandbox's process, with `variables` added.

    The caller's settings and proxies must not reach such a process, and the caller's language must not change its log.
    """
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("HAWSER_", "PG", "TEMPORAL_"))
    }
    return inherited | {"LC_ALL": "C.UTF-8", "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"} | dict(variables or {})


class Process:
    """One of the sandbox's processes, running or not. It has a working folder with its log and its pid file."""

    def __init__(self, sandbox: Path, name: str) -> None:
        self.name = name
        self.folder = sandbox / name
        self.log = self.folder / "log"
        self._pid_file = self.folder / "pid"

    def find(self) -> psutil.Process | None:
        """Returns the operating system's process, or None if it is not running."""
        with suppress(FileNotFoundError, ValueError, psutil.Error):
            pid, started = self._pid_file.read_text().split()
            running = psutil.Process(int(pid))
            # After a reboot, the pid may belong to another process.
            if _start_ticks(running.pid) == started and running.status() != psutil.STATUS_ZOMBIE:
                return running
        return None

    def peak_memory_bytes(self) -> int:
        status = Path(f"/proc/{self._pid_file.read_text().split()[0]}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10

    def run_setup(self, command: Sequence[str | Path]) -> None:
        """Runs a set-up command in the process's folder, and waits for its end."""
        with self.log.open("ab") as log:
            if subprocess.call(
                command, cwd=self.folder, env=child_environment(), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            ):
                raise self._failure("could not be set up")

    def start(self, launch: LaunchSpec) -> None:
        """Starts the process, and returns once its log shows that it is ready."""
        with self.log.open("ab") as log, self.log.open("rb") as reader:
            reader.seek(0, os.SEEK_END)
            child = subprocess.Popen(
                launch.command,
                cwd=self.folder,
                env=child_environment(launch.variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            self._pid_file.write_text(f"{child.pid} {_start_ticks(child.pid)}")
            threading.Thread(target=child.wait, daemon=True).start()
            deadline = time.monotonic() + _START_SECONDS
            logged = reader.read()
            while launch.ready.encode() not in logged:
                if child.returncode is not None:
                    raise self._failure(f"exited with status {child.returncode}")
                if time.monotonic() > deadline:
                    self.stop(signal.SIGKILL)
                    raise self._failure(f"did not serve within {_START_SECONDS} s")
                time.sleep(0.05)
                logged = logged[-1000:] + reader.read()

    def stop(self, stop_signal: signal.Signals) -> None:
        """Signals the process, and waits for it and its children to end. Any that take too long are killed."""
        running = self.find()
        if not running:
            return
        with suppress(psutil.NoSuchProcess):
            family = [running, *running.children(recursive=True)]
            running.send_signal(stop_signal)
            running.resume()
            deadline = time.monotonic() + (0 if stop_signal == signal.SIGKILL else _STOP_SECONDS)
            while family := [member for member in family if _is_alive(member)]:
                if time.monotonic() > deadline:
                    for member in family:
                        with suppress(psutil.NoSuchProcess):
                            member.kill()
                time.sleep(0.02)

    def _failure(self, what: str) -> HawserError:
        """Returns an error that quotes the end of the log."""
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - 20_000))
            lines = log.read().decode(errors="replace").expandtabs(4).splitlines()
        # Java's stack frames would push the cause out of sight.
        tail = [line[:400] for line in lines if not line.startswith("    at ")][-_TAIL_LINES:]
        return HawserError("\n".join([f"{self.name} {what}. The end of {self.log}:", *tail]))


def _start_ticks(pid: int) -> str:
    """Returns a process's start time in ticks since boot. Unlike a time of day, it stays when the clock is set."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]


def _is_alive(process: psutil.Process) -> bool:
    """Returns whether a process runs. A zombie with other threads counts, as they may hold its ports and files."""
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False
