"""Queues signals for Temporal's workflows in the table `workflow_outbox`, in the transaction that causes them.

The worker's dispatcher sends each signal from there, and starts its workflow if that is not running.
"""

from collections.abc import Collection
from typing import Literal

from hawser.store.db import db_queries
from hawser.store.db.database import Channel, Session

ConflictSignal = Literal["evidence_changed", "operator_acted", "verdict_answered", "unblocked", "left_set"]
SnapshotSignal = Literal[
    "rule_changed", "phase_finished", "chunk_failed", "paused", "resumed", "unblocked", "interrupted", "cancelled"
]
PublicationSignal = Literal["approved", "node_answered"]
DeliverySignal = Literal["commands_emitted", "results_recorded"]


async def signal_conflicts(session: Session, signal: ConflictSignal, identifiers: Collection[int]) -> None:
    """Signals each conflict's own workflow, or the ConflictSet workflow that decides it."""
    if identifiers:
        await db_queries.add_conflict_signals(session, signal, list(identifiers))
        await session.notify(Channel.WORKFLOWS, "")


async def signal_snapshots(session: Session, signal: SnapshotSignal, identifiers: Collection[int]) -> None:
    await _queue_signals(session, "snapshot", signal, identifiers)


async def signal_publications(session: Session, signal: PublicationSignal, identifiers: Collection[int]) -> None:
    await _queue_signals(session, "publication", signal, identifiers)


async def signal_deliveries(session: Session, signal: DeliverySignal, nodes: Collection[str]) -> None:
    await _queue_signals(session, "delivery", signal, nodes)


async def restart_workflow(session: Session, kind: str, subject: str) -> None:
    """Makes the dispatcher start a workflow that Temporal has lost, or that was terminated."""
    await _queue_signals(session, kind, "restarted", [subject])


async def _queue_signals(session: Session, kind: str, signal: str, subjects: Collection[int | str]) -> None:
    if subjects:
        await db_queries.add_signals(session, kind, signal, list(map(str, subjects)))
        await session.notify(Channel.WORKFLOWS, "")
