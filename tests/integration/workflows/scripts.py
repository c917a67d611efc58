"""Scripts that lead each workflow through all its transitions, with the answers that PostgreSQL would give.

An entry is either a step with its result or its failure, or the name of a signal to send once the workflow waits.
"""

from datetime import UTC, datetime, timedelta

from hawser.core.base.transitions import Transition
from hawser.core.conflicts.states import State
from hawser.core.snapshots.record import Phase, SnapshotStatus
from workflows import conflict, conflict_set, delivery, publication, snapshot

AT = datetime(2030, 1, 1, tzinfo=UTC)
FAILURE = OSError("The server does not answer")
DETECTED, AUTOMATIC, MANUAL, DECIDED, NOTIFIED, CONFIRMED, EXPIRED, CANCELLED = State


class ConflictScript(list):
    """Each step returns the conflict after the given further states, and with the given fields."""

    def __init__(self):
        self.states = [DETECTED]

    def step(self, step, *states, **fields):
        self.states += states
        path = [Transition(number, state, "hawser", AT) for number, state in enumerate(self.states, 1)]
        usual = {"needs_shore_row": False, "applied_on_shore": False, "escalate_in_seconds": None, "is_failing": False}
        view = conflict.ConflictView(
            1, "ship-1", "orders", self.states[-1], "Waiting.", path, 1, retry_limit_seconds=1, **usual | fields
        )
        return self.add((step, view))

    def add(self, entry):
        self.append(entry)
        return self


def conflict_scripts():
    read, arbitrate, close = conflict.READ_CONFLICT, conflict.ARBITRATE, conflict.CLOSE_CONFLICT
    automatic = ConflictScript().step(read, needs_shore_row=True).step(conflict.READ_SHORE_ROW).step(arbitrate)
    automatic.add("unblocked").step(read).step(arbitrate, AUTOMATIC).step(arbitrate, DECIDED)
    automatic.step(conflict.RELEASE_VERDICT, NOTIFIED).add((conflict.APPLY_VERDICT, FAILURE))
    automatic.step(read, is_failing=True).step(conflict.APPLY_VERDICT, applied_on_shore=True, is_failing=True)
    automatic.step(conflict.CLEAR_FAILURE, applied_on_shore=True)
    automatic.add("verdict_answered").step(read, CONFIRMED).step(close)

    escalated = ConflictScript().step(read).step(arbitrate, AUTOMATIC).step(arbitrate, MANUAL)
    escalated.step(arbitrate, escalate_in_seconds=1).step(read, escalate_in_seconds=0, needs_shore_row=True)
    escalated.step(conflict.ESCALATE, needs_shore_row=True).step(conflict.READ_SHORE_ROW).step(arbitrate)
    escalated.add("operator_acted").step(read, DECIDED).step(conflict.RELEASE_VERDICT, NOTIFIED)
    escalated.step(conflict.APPLY_VERDICT, EXPIRED).step(close)

    cancelled = ConflictScript().step(read).step(arbitrate, MANUAL).step(arbitrate)
    cancelled.add("evidence_changed").step(read).step(arbitrate).add("operator_acted").step(read, CANCELLED).step(close)

    cancelled_early = ConflictScript().step(read).step(arbitrate).add("unknown").step(read, CANCELLED).step(close)
    retired = ConflictScript().step(read, MANUAL, DECIDED, EXPIRED).step(close)
    return {
        "automatic": automatic,
        "escalated": escalated,
        "cancelled": cancelled,
        "cancelled-early": cancelled_early,
        "retired": retired,
    }


class SnapshotScript(list):
    """Each step returns the snapshot in its state and phase so far, with the given changes."""

    def __init__(self):
        self.state, self.phase, self.next_phase = SnapshotStatus.WAITING, None, Phase.COMPARING
        self.path = [Transition(1, self.state, "admin", AT)]

    def step(self, step, state=None, must_wait=False, retry_in_seconds=None, is_finished=False, **phases):
        self.state = SnapshotStatus(state or self.state)
        vars(self).update(phases)
        if (self.state, self.phase) != (self.path[-1].state, self.path[-1].phase):
            self.path = [*self.path, Transition(len(self.path) + 1, self.state, "hawser", AT, phase=self.phase)]
        is_finished |= self.state in ("done", "cancelled")
        can_move = not is_finished and self.state != "paused" and retry_in_seconds is None
        place = 1, "ship-1", "orders", self.state, self.phase, self.next_phase, "Waiting.", self.path[-10:], {}
        return self.add((step, snapshot.SnapshotView(*place, is_finished, can_move, must_wait, retry_in_seconds, 0)))

    def wake(self, signal, state=None, **fields):
        """Adds a signal, or with None a timer, and the two steps that follow every wait."""
        if signal:
            self.add(signal)
        return self.step(snapshot.READ_SNAPSHOT, state, **fields).step(snapshot.BIND_VERSION, **fields)

    def start(self):
        self.step(snapshot.CHECK_PRECEDENCE).step(snapshot.START_PHASE, "running", phase=Phase.COMPARING)
        return self.step(snapshot.REQUEST_CHUNKS, must_wait=True)

    def add(self, entry):
        self.append(entry)
        return self


def snapshot_scripts():
    read, precedence, request = snapshot.READ_SNAPSHOT, snapshot.CHECK_PRECEDENCE, snapshot.REQUEST_CHUNKS
    load = SnapshotScript().wake(None).step(precedence, must_wait=True).wake("unblocked").start()
    load.wake("paused", "paused").wake("resumed", "running").step(request, must_wait=True)
    load.wake("chunk_failed", "failed", retry_in_seconds=1).wake(None, retry_in_seconds=0)
    load.step(snapshot.RETRY_SNAPSHOT, "running").add((request, FAILURE)).wake(None).step(request, must_wait=True)
    load.wake("phase_finished").step(request).step(snapshot.COUNT_DIFFERENCES, next_phase=Phase.FILLED)
    load.step(snapshot.START_PHASE, phase=Phase.FILLED, next_phase=Phase.LINKING).step(precedence)
    load.step(snapshot.START_PHASE, phase=Phase.LINKING, next_phase=None).step(request, must_wait=True)
    load.wake("phase_finished").step(request).step(snapshot.FINISH_SNAPSHOT, "done")

    restarted = SnapshotScript().wake(None, "paused").wake("resumed", "waiting").start()
    restarted.wake("rule_changed", "waiting", phase=None, retry_in_seconds=1).wake(None, retry_in_seconds=0)
    restarted.step(snapshot.RETRY_SNAPSHOT).step(precedence).step(snapshot.START_PHASE, "failed", retry_in_seconds=60)
    restarted.wake("interrupted", "waiting").start().wake("chunk_failed", "failed", retry_in_seconds=60)
    restarted.wake("paused", "paused").add("cancelled").step(read, "cancelled")

    cancelled = {
        "cancelled-waiting": SnapshotScript().step(read).step(snapshot.BIND_VERSION, "cancelled"),
        "cancelled-running": SnapshotScript().wake(None).start().add("cancelled").step(read, "cancelled"),
        "cancelled-failed": SnapshotScript().wake(None, "failed", retry_in_seconds=60).add("unknown"),
    }
    cancelled["cancelled-failed"].step(read, "cancelled")
    return {"load": load, "restarted": restarted, **cancelled}


def delivery_step(received, overdue_in_seconds, is_alerted=False, checkpoint=0):
    """Returns the steps of one look at a ship that has commands up to seq 9."""
    received_at = AT + timedelta(hours=1) if received else None
    view = delivery.DeliveryView(9, received, checkpoint, overdue_in_seconds, is_alerted, AT, received_at, received_at)
    entries = [(delivery.ADVANCE_CHECKPOINT, view), (delivery.DELETE_ANSWERED_COMMANDS, None)]
    entries += [(delivery.SET_OVERDUE_ALERT, None)] if is_alerted != (overdue_in_seconds == 0) else []
    return entries + ([(delivery.FINISH_DELIVERY, None)] if overdue_in_seconds is None else [])


def delivery_scripts():
    look, results = delivery_step, "results_recorded"
    return {
        "prompt": look(9, None, checkpoint=9),
        "late": [
            *look(0, 1),
            *look(0, 0),
            results,
            *look(5, 1, is_alerted=True),
            *look(5, 0),
            "commands_emitted",
            *look(5, 60, is_alerted=True, checkpoint=5),
            results,
            *look(7, 60, checkpoint=5),
            "unknown",
            (delivery.ADVANCE_CHECKPOINT, FAILURE),
            *look(7, 60, checkpoint=7),
            results,
            *look(9, None, checkpoint=9),
        ],
        "retired": [*look(0, 60), results, *look(0, None, checkpoint=9)],
        "retired-overdue": [*look(0, 0), results, *look(0, None, is_alerted=True, checkpoint=9)],
    }


def publication_scripts():
    def read(is_offered):
        return publication.READ_PUBLICATION, publication.PublicationView(["orders"], "admin", AT, is_offered)

    def count(active, refused, waiting):
        return publication.COUNT_ANSWERS, publication.Answers(active, refused, waiting)

    offer, finish = publication.OFFER_VERSIONS, (publication.FINISH_PUBLICATION, None)
    first_tries = [read(False), (offer, FAILURE), read(False), (offer, None)]
    return {
        "active": [*first_tries, count(1, 0, 1), "node_answered", count(2, 0, 0), finish],
        "refused": [read(True), count(0, 0, 2), "unknown", count(1, 1, 0), finish],
    }


def conflict_set_scripts():
    def read(open_count, undecided=(), decided=(), others=(), is_full=False, escalate_in_seconds=None):
        lists = list(undecided), list(decided), list(others)
        counts = {"NOTIFIED": open_count} if open_count else {}
        view = conflict_set.ConflictSetView("ship-1", "orders", counts, *lists, is_full, escalate_in_seconds, 1)
        return conflict_set.READ_CONFLICT_SET, view

    def result(step, *decided):
        return step, conflict_set.SetResult(["DETECTED > AUTO_ARBITRATING: 2 (ids 1-2)."], list(decided))

    deciding = [(conflict_set.READ_SHORE_ROWS, [1, 2]), result(conflict_set.ARBITRATE_SET, 1, 2)]
    applying, closing = conflict_set.APPLY_VERDICTS, result(conflict_set.CLOSE_CONFLICTS)
    return {
        "storm": [
            *(read(3, undecided=[1, 2], is_full=True), *deciding, (applying, FAILURE)),
            *(read(3, undecided=[3], decided=[1, 2], others=[4]), *deciding, result(applying), closing),
            *(read(3, escalate_in_seconds=0), (conflict_set.RECHECK_CONFLICTS, 3), read(3, others=[1]), closing),
            *(read(3), "verdict_answered", read(0, others=[1, 2, 3]), closing, read(0)),
        ],
        "handed-over": [read(1), "operator_acted", read(0)],
    }


SUBJECTS = {"Conflict": 1, "Snapshot": 1, "Publication": 1, "Delivery": "ship-1", "ConflictSet": "ship-1/orders"}
SCRIPTS = {
    "Conflict": conflict_scripts(),
    "Snapshot": snapshot_scripts(),
    "Delivery": delivery_scripts(),
    "Publication": publication_scripts(),
    "ConflictSet": conflict_set_scripts(),
}
