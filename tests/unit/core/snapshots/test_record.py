"""How a snapshot record counts its progress, handles a failure, and describes itself."""

from datetime import UTC, datetime, timedelta

import pytest

from hawser.core.conflicts.record import AUTOMATIC
from hawser.core.snapshots import status_text
from hawser.core.snapshots.healing import Healing
from hawser.core.snapshots.record import Phase, Purpose, SnapshotRecord, SnapshotStatus

NOW = datetime(2026, 3, 31, tzinfo=UTC)


def new_snapshot(purpose=Purpose.LOAD, actor="ann", **fields):
    return SnapshotRecord(node="ship-1", rule="jobs", purpose=purpose, source="shore", since=1, actor=actor, **fields)


def test_a_failed_load_is_tried_after_5_seconds_then_less_often_down_to_hourly():
    load, delays = new_snapshot(), []
    for _ in range(30):
        load.fail("MySQL is away", NOW)
        delays.append((load.retry_at - NOW).total_seconds())
    assert (delays[0], delays[-1], delays == sorted(delays)) == (5, 3600, True)
    assert status_text.summary(load) == "Failed: MySQL is away. It is tried again."


@pytest.mark.parametrize("purpose", [Purpose.VERIFY, Purpose.REPAIR])
def test_a_failed_verification_or_repair_is_retried_only_if_hawser_started_it(purpose):
    manual, automatic = new_snapshot(purpose), new_snapshot(purpose, actor=AUTOMATIC)
    for snapshot in (manual, automatic):
        snapshot.fail("MySQL is away", NOW)
    assert (manual.finished_at, manual.retry_at) == (NOW, None)
    assert (automatic.finished_at, automatic.retry_at) == (None, NOW + timedelta(seconds=5))


def test_a_healing_counts_as_catching_up_until_it_has_made_its_deletes():
    assert new_snapshot(Purpose.CATCH_UP, healing=Healing(cause="A gap."), phase=Phase.FILLED).loading_rule.behind


def test_a_paused_load_stays_paused_through_a_failure_and_a_fresh_start():
    load = new_snapshot(state=SnapshotStatus.PAUSED, rows_done=500)
    load.fail("MySQL is away", NOW)
    load.start_over()
    assert (load.state, load.retry_at, load.rows_done) == (SnapshotStatus.PAUSED, None, 0)


def test_a_day_without_a_link_counts_as_a_minute_in_the_rate():
    load = new_snapshot(state=SnapshotStatus.RUNNING, phase=Phase.COMPARING, rows_done=1000, rows_total=7000)
    for seconds in (0, 40, 40 + 86400):
        load.record_progress(NOW + timedelta(seconds=seconds))
    assert status_text.summary(load) == "Loading: 1,000 of about 7,000 rows, 10 a second, 10 min left."


def test_missing_rows_are_expected_only_while_a_load_brings_them():
    assert new_snapshot(new_rows=True, phase=Phase.COMPARING).loading_rule.new_rows
    assert (
        new_snapshot(new_rows=True, phase=Phase.LINKING).loading_rule,
        new_snapshot(Purpose.REPAIR).loading_rule,
    ) == (
        None,
        None,
    )


def test_only_a_repair_that_left_no_difference_says_that_all_are_repaired():
    examples = (Purpose.REPAIR, 0), (Purpose.REPAIR, 1), (Purpose.VERIFY, 0)
    summaries = [
        status_text.summary(new_snapshot(purpose, state=SnapshotStatus.DONE, missing=2, unmended=left))
        for purpose, left in examples
    ]
    assert ["All are repaired" in summary for summary in summaries] == [True, False, False]
