"""Commands that the ship has acknowledged, until each has been applied. A blocked rule's step out and wait."""

from contextlib import closing
from functools import lru_cache

from hawser.core import wire
from hawser.core.changes import SHORE, Batch
from hawser.core.errors import HawserError, full_stop
from hawser.core.plan import Plan
from hawser.core.streams import HELD_PREFIX, MAIN, Load, Outcome, Stream, Waiting
from ship_agent.facts import Credentials, Mailbox, MailStream
from ship_agent.state import State

_AIMED_BYTES = 1 << 20


@lru_cache(maxsize=2000)
def plan(state: State, assignment: int) -> Plan:
    return Plan(state.assignment(assignment))


def receive(state: State, through: int, body: bytes) -> None:
    mailbox = state.get(Mailbox)
    if through > mailbox.received:
        _store(state, MAIN, body)
        mailbox.received = through
        state.put(mailbox)


def _store(state: State, name: str, body: bytes) -> None:
    _, boundary, changes, size_bytes = wire.decode(body)
    first = changes[0]
    state.run(
        "put_commands", name, changes[-1].seq, first.seq, first.assignment, boundary, len(changes), size_bytes, body
    )


def waiting(state: State) -> dict[str, Waiting]:
    """By the name of their stream."""
    found = {}
    for name, stream in state.get(Mailbox).streams.items():
        if name != MAIN and (oldest := state.run("oldest_commands", name).fetchone()):
            rule = plan(state, oldest[1]).rule
            found[name] = Waiting(rule.name, rule.ship_table, max(oldest[0], stream.settled + 1))
    return found


def is_empty(state: State) -> bool:
    return not state.run("oldest_commands", MAIN).fetchone() and not waiting(state)


def held(state: State) -> dict[str, str]:
    """The rules whose commands wait, and why."""
    streams = state.get(Mailbox).streams
    return {item.rule: streams[name].reason for name, item in waiting(state).items() if streams[name].reason}


def next_load(state: State, name: str) -> Load | None:
    settled = state.get(Mailbox).streams.get(name, MailStream()).settled
    through = size = 0
    with closing(state.run("command_batches", name)) as batches:
        for boundary, size_bytes in batches:
            if through > settled and size >= _AIMED_BYTES:
                break
            through, size = max(through, boundary), size + size_bytes
    return _load(state, name, settled, through) if through > settled else None


def _load(state: State, name: str, after_seq: int, through_seq: int) -> Load:
    batches = (wire.decode(body) for (body,) in state.run("command_bodies", name, through_seq).fetchall())
    runs = [[change for change in batch.changes if after_seq < change.seq <= through_seq] for batch in batches]
    plans = {each: plan(state, each) for each in {change.assignment for run in runs for change in run}}
    others = [item for stream, item in waiting(state).items() if stream != name]
    # The ship's epoch names the ledger row: a rebuilt ship gets again what it had not answered.
    return Load(Stream(SHORE, state.get(Credentials).epoch, name), after_seq, list(filter(None, runs)), plans, others)


def settle(state: State, load: Load, outcome: Outcome) -> None:
    """The answers are already in the binlog, so this only moves the stream on."""
    name, mailbox = load.stream.name, state.get(Mailbox)
    if not load.after_seq <= outcome.seq <= mailbox.received:
        raise HawserError(
            f"MySQL has applied commands up to {outcome.seq}, but the ship's state says {load.after_seq}. "
            "Was one of them restored from a backup?"
        )
    if outcome.seq != load.runs[-1][-1].seq:
        load = _load(state, name, load.after_seq, outcome.seq)
    with state.transaction():
        if outcome.seq > load.after_seq:
            mailbox.streams[name] = MailStream(settled=outcome.seq)
        for rule, runs in load.split(outcome)[1].items():
            mailbox.streams.setdefault(HELD_PREFIX + rule, MailStream())
            for run in runs:
                batch = Batch(load.stream.epoch, run[-1].seq if run is runs[-1] else 0, run)
                _store(state, HELD_PREFIX + rule, wire.encode(batch))
        for rule, hold in outcome.held.items():
            if hold.reason and (stream := mailbox.streams.get(HELD_PREFIX + rule)):
                stream.failures, stream.reason = stream.failures + 1, full_stop(hold.reason[:1000])
        state.run("drop_commands", name, outcome.seq)
        state.put(mailbox)
