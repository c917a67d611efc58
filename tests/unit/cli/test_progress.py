"""The progress that the CLI shows while it waits for snapshots."""

import pytest

from hawser.cli.progress import SnapshotPoll, wait_with_progress
from hawser.core.operator.loads import Snapshot

FIGURES = "250 of about 1,000 rows, 50 a second, 15 s left"


@pytest.mark.parametrize(("terminal", "bar"), [("1", "━"), ("0", "[#####               ]")])
def test_a_wait_shows_a_bar_with_rows_rate_and_time_left(monkeypatch, capsys, terminal, bar):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    load = Snapshot.model_construct(
        state="running", rows_done=250, rows_total=1000, rows_per_second=50, seconds_left=15, progress_at=None
    )
    shown = []

    def poll():
        shown.append(capsys.readouterr().err)
        return SnapshotPoll([load], is_over=FIGURES in "".join(shown))

    wait_with_progress("Loading", poll, 20)
    assert FIGURES in "".join(shown)
    assert bar in "".join(shown)
