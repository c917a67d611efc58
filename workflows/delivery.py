"""The Delivery workflow follows one ship's commands until each has its result, however long the ship is away.

The commands and their results move outside Temporal. Its state is that of the oldest command with no result.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from temporalio import workflow
from temporalio.common import RawValue

from workflows.steps import Step, StepFailedError
from workflows.timeline import Timeline, WorkflowStatus
from workflows.waiting import REREAD, Timer, Waiter


class DeliveryState(StrEnum):
    """How far the oldest command with no result has come."""

    EMITTED = "emitted"
    RECEIVED = "received"
    OVERDUE = "overdue"
    DELIVERED = "delivered"


@dataclass(frozen=True)
class DeliveryView:
    """One ship's commands as PostgreSQL has them. The three numbers are seqs."""

    emitted: int
    received: int
    checkpoint: int
    """Every command up to this one has its result."""
    overdue_in_seconds: float | None
    """None if every command has its result."""
    is_alerted: bool
    emitted_at: datetime | None
    """When the oldest command was made that had no result at the last step."""
    received_at: datetime | None
    answered_at: datetime | None

    @property
    def state(self) -> DeliveryState:
        if self.overdue_in_seconds is None:
            return DeliveryState.DELIVERED
        if self.overdue_in_seconds == 0:
            return DeliveryState.OVERDUE
        return DeliveryState.RECEIVED if self.received > self.checkpoint else DeliveryState.EMITTED


@dataclass(frozen=True)
class OverdueAlert:
    """Says whether a ship's alert `delivery_overdue` is to be active."""

    node: str
    is_active: bool


ADVANCE_CHECKPOINT = Step("advance_checkpoint", str, DeliveryView)
DELETE_ANSWERED_COMMANDS = Step("delete_answered_commands", str, type(None))
SET_OVERDUE_ALERT = Step("set_overdue_alert", OverdueAlert, type(None))
FINISH_DELIVERY = Step("finish_delivery", str, type(None))


@workflow.defn(name="Delivery")
class DeliveryWorkflow:
    """Its id is `delivery/SHIP`. It ends when nothing is left to deliver, and the next command starts another run."""

    def __init__(self) -> None:
        self._timeline, self._waiter = Timeline(), Waiter()

    @workflow.run
    async def run(self, node: str) -> str:
        self._timeline.index(node, [])
        while True:
            self._waiter.before_reading()
            try:
                delivery = await self._advance(node)
            except StepFailedError as error:
                self._timeline.show_failure(error)
                await self._waiter.wait(self._waiter.back_off())
            else:
                if delivery.state == DeliveryState.DELIVERED and not self._waiter.is_signalled:
                    return delivery.state
                seconds = delivery.overdue_in_seconds
                await self._waiter.wait(Timer("delivery_overdue_seconds", seconds) if seconds else REREAD)
            self._timeline.continue_as_new_if_long(node)

    async def _advance(self, node: str) -> DeliveryView:
        delivery = await ADVANCE_CHECKPOINT(node, "Move the checkpoint past the commands that have results")
        self._follow(node, delivery)
        await DELETE_ANSWERED_COMMANDS(node, "Delete the commands that all their ships have answered")
        is_overdue = delivery.state == DeliveryState.OVERDUE
        if is_overdue != delivery.is_alerted:
            verb = "Raise" if is_overdue else "Clear"
            await SET_OVERDUE_ALERT(OverdueAlert(node, is_overdue), f"{verb} the alert delivery_overdue")
        if delivery.state == DeliveryState.DELIVERED:
            await FINISH_DELIVERY(node, "Stop following the ship until its next command")
        return delivery

    def _follow(self, node: str, delivery: DeliveryView) -> None:
        """Records the present state, and those that the commands have passed since the last step."""
        timeline, state, emitted_at = self._timeline, delivery.state, delivery.emitted_at
        was_received = bool(emitted_at and delivery.received_at and delivery.received_at >= emitted_at)
        if state == DeliveryState.EMITTED or (emitted_at and timeline.state in (None, DeliveryState.DELIVERED)):
            timeline.enter(DeliveryState.EMITTED, "the shore", emitted_at, f"Commands up to {delivery.emitted:,}.")
        if state == DeliveryState.RECEIVED or (state == DeliveryState.DELIVERED and was_received):
            timeline.enter(DeliveryState.RECEIVED, node, delivery.received_at, f"Commands up to {delivery.received:,}.")
        if state == DeliveryState.DELIVERED:
            summary = f"Every command up to {delivery.checkpoint:,} has its result."
            timeline.enter(state, node, delivery.answered_at if was_received else None, summary)
        else:
            verb = "answer" if delivery.received > delivery.checkpoint else "fetch"
            commands = f"its commands from {delivery.checkpoint + 1:,} on; the latest is {delivery.emitted:,}"
            summary = f"Waiting for {node} to {verb} {commands}."
            timeline.enter(state, "the timer delivery_overdue_seconds", note=summary)
        counts = {"emitted": delivery.emitted, "received": delivery.received, "checkpoint": delivery.checkpoint}
        timeline.show(summary, counts)

    @workflow.signal
    def commands_emitted(self) -> None:
        """The shore has made commands for a ship that had none waiting."""
        self._waiter.wake()

    @workflow.signal
    def results_recorded(self) -> None:
        """Commands have their results, from the ship or because it was retired."""
        self._waiter.wake()

    @workflow.signal(dynamic=True)
    def other_signal(self, _name: str, _arguments: Sequence[RawValue]) -> None:
        self._waiter.wake()

    @workflow.query
    def status(self) -> WorkflowStatus:
        return self._timeline.status(self._waiter)
