"""Paces the verbs that poll the operator API until something has happened."""

import time
from collections.abc import Iterator

import click

timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    default=300,
    show_default=True,
    metavar="SECONDS",
    help="When to give up.",
)


def polls(timeout_seconds: float) -> Iterator[bool]:
    """Yields once for each poll, with pauses that grow to a second. The value is True for the last poll."""
    started = time.monotonic()
    while (waited := time.monotonic() - started) < timeout_seconds:
        yield False
        time.sleep(min(1.0, 0.05 + waited / 20))
    yield True
