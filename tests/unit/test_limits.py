"""Each reader of untrusted input refuses a bomb, in a process that has little memory and little processor time."""

import asyncio
import resource
import subprocess
import sys
from pathlib import Path
from tempfile import mkdtemp

import httpx
import pytest

from hawser.core.base.errors import HawserError
from hawser.core.link.protocol import PollRequest
from hawser.core.messages import wire
from hawser.core.rules.rulefile import RuleSource
from hawser.settings import ShipSettings
from ship_agent.link.http import Link
from ship_agent.storage.state import ShipState
from tests.bombs import BATCHES, RULE_FILES

MEMORY_BYTES, PROCESSOR_SECONDS = 512 << 20, 30


def poll_endless_response(chunk):
    """Has the ship's link poll a shore whose response repeats the bytes without end."""

    async def endless():
        while True:
            yield chunk

    transport = httpx.MockTransport(lambda _: httpx.Response(200, content=endless()))
    settings = ShipSettings(mysql_dsn="", gateway_url="https://shore")
    asyncio.run(Link(settings, ShipState(Path(mkdtemp()), create=True), transport=transport).listen(PollRequest()))


# For each reader: the function that reads an input, and the bombs to give it.
READERS = {
    "batch": (wire.decode, BATCHES),
    "rules": (lambda content: RuleSource.read("rules.yaml", content), RULE_FILES),
    "ship": (poll_endless_response, {"endless": (lambda: bytes(1 << 16), "over 32 MiB")}),
}


@pytest.mark.parametrize(("reader", "bomb"), [(reader, bomb) for reader in READERS for bomb in READERS[reader][1]])
def test_a_bomb_is_refused_with_an_explanation(reader, bomb, tmp_path, monkeypatch):
    """Runs this module as a child process, which limits its own resources and then reads the bomb."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    done = subprocess.run(
        [sys.executable, "-m", "tests.unit.test_limits", reader, bomb], capture_output=True, text=True
    )
    assert READERS[reader][1][bomb][1] in done.stdout, done.stderr


if __name__ == "__main__":
    read, bombs = READERS[sys.argv[1]]
    content = bombs[sys.argv[2]][0]()
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (PROCESSOR_SECONDS, PROCESSOR_SECONDS))
    try:
        read(content)
    except HawserError as error:
        print(error)
