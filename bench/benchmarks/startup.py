"""How much CPU the commands take to start, beside a Python that only imports click."""

import os
import resource
import ssl
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from statistics import median
from threading import Thread

import trustme

from bench.stage import Figure
from hawser.core.link.protocol import CaptureStatus
from hawser.core.operator.operating import Status

_RUNS = 15
_PROGRAMS = Path(sys.executable).parent
# Each command, and the most that it may take as a multiple of the peer's time.
_TARGETS = {"hawser --help": 2, "hawser status": 4, "hawser-ship --help": 2}


@contextmanager
def stand_in_api(folder: Path, answers: Mapping[str, tuple[int, str]]) -> Iterator[dict[str, str]]:
    """Serves a fixed HTTP status and body for each address, and gives the variables that point `hawser` at them."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            code, body = answers[self.path]
            self.send_response(code)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_: object) -> None:
            pass

    authority, context, ca_file = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), str(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(ca_file)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield {"HAWSER_URL": f"https://127.0.0.1:{server.server_port}", "HAWSER_CA_FILE": ca_file, "no_proxy": "*"}
        finally:
            server.shutdown()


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
        # The commands take turns, so that a change in the machine's load reaches all of them.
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
