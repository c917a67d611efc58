"""A ship with no database that speaks the real protocol: it uploads, polls, answers commands and sends heartbeats."""

import asyncio
import secrets
import time
from contextlib import suppress

from pydantic import BaseModel

from bench.harness.gateway_caller import GatewayCaller, OvertakenCallError, SimulatedNetwork
from hawser import __version__
from hawser.core.link.protocol import (
    Acknowledgement,
    Backlog,
    CaptureStatus,
    Enrolment,
    Heartbeat,
    HeartbeatNumber,
    HeartbeatResponse,
    Identity,
    PollRequest,
    PollResponse,
    RulesAnswer,
)
from hawser.core.messages import wire
from hawser.core.messages.control import ProgressMessage, control_message
from hawser.core.rows.changes import Batch, Change, Operation
from hawser.core.rows.values import Row
from hawser.core.rules.capabilities import CLIENT_LEVEL
from hawser.core.rules.mapping import ChangeDraft
from hawser.core.rules.plan import Plan
from hawser.site.mysql.markers import PULSE_SECONDS

UP, DOWN = "positions", "notices"
TABLES = """
CREATE TABLE position (
  ship INT, n INT, latitude DOUBLE, longitude DOUBLE, state VARCHAR(20), remark VARCHAR(200), PRIMARY KEY (ship, n));
CREATE TABLE notice (id INT PRIMARY KEY, text VARCHAR(200))
"""
RULES = f"""\
rules:
  - {{name: {UP}, table: fleet.position, direction: up, priority: normal, initial_load: none,
     columns: [ship, n, latitude, longitude, state, remark]}}
  - {{name: {DOWN}, table: fleet.notice, direction: down, priority: normal, initial_load: none, columns: [id, text]}}
"""
_STATE_COLUMN = 4
_BATCH_CHANGES = 1000


def _json(message: BaseModel) -> bytes:
    return message.model_dump_json(exclude_defaults=True).encode()


def _now_ms() -> int:
    return int(time.time() * 1000)


class SimulatedShip:
    """One simulated ship. It has one batch in flight, where the ship client may have four."""

    def __init__(self, network: SimulatedNetwork, number: int) -> None:
        self._network = network
        self.number = number
        self.node = f"sim-{number}"
        self._uploader = GatewayCaller(network)
        self._poller = GatewayCaller(network)
        self._poll_request = PollRequest(
            level=CLIENT_LEVEL, acknowledged_heartbeats=0, limit_bytes=1 << 16, last_chunk_request=0
        )
        self._epoch = 0
        self._plans: dict[str, Plan] = {}
        self._outbox: list[Change] = []
        self._sent_seqs: dict[int, int] = {}
        """For each assignment, the last seq that the shore has acknowledged."""
        self._seq = self._barrier_seq = 0
        self._barrier_seqs: dict[str, int] = {}
        self._row: Row = ()
        self._wake_up = asyncio.Event()
        self._heartbeat_due = True
        self._written_at_heartbeat = 0
        self.written = 0
        self.inserted_at: list[float] = []
        self.notices: list[Row] = []
        self.has_sent_heartbeat = False

    def drop_connections(self) -> None:
        self._uploader.drop()
        self._poller.drop()

    async def run(self, code: str) -> None:
        """Enrols with the code, and then uploads and polls until it is cancelled."""
        token = secrets.token_urlsafe(24)
        enrolment = Enrolment(code=code, token=token, state_id=self.node, client_version=__version__)
        self._epoch = Identity.model_validate_json(await self._uploader.call("enroll", _json(enrolment))).epoch
        self._uploader.token = self._poller.token = token
        await asyncio.gather(self._upload_forever(), self._poll_forever())

    def write(self) -> None:
        """Makes one change: an insert, or next time an update of that row. An update applied twice would conflict."""
        plan, random, before = self._plans[UP], self._network.random, self._row
        if self.written % 2:
            self._row = (*before[:_STATE_COLUMN], "confirmed", *before[_STATE_COLUMN + 1 :])
            draft = ChangeDraft(Operation.UPDATE, before[:2], (_STATE_COLUMN,), ("confirmed",), plan.digest(before))
        else:
            place = round(random.uniform(-60, 60), 5), round(random.uniform(-180, 180), 5)
            self._row = (self.number, len(self.inserted_at), *place, "reported", f"Wind {random.randrange(40)} knots")
            self.inserted_at.append(time.monotonic())
            draft = ChangeDraft(Operation.INSERT, self._row[:2], plan.beyond_key, self._row[2:])
        self.written += 1
        # `_enqueue` fills in the seq, the position and the commit time.
        self._enqueue(draft.to_change(0, plan.assignment.id, (), 0))

    def _enqueue(self, change: Change) -> None:
        self._seq += 1
        self._outbox.append(change._replace(seq=self._seq, position=(1, 500 * self._seq, 0), committed_ms=_now_ms()))
        if len(self._outbox) == 1:
            self._wake_up.set()

    async def _upload_forever(self) -> None:
        """Sends heartbeats and batches, and observes the delays that the shore asks for, as the ship client does."""
        heartbeat_at = send_at = 0.0
        while True:
            self._wake_up.clear()
            if self._heartbeat_due or (self._written_at_heartbeat != self.written and time.monotonic() > heartbeat_at):
                started = time.monotonic()
                response = await self._send_heartbeat()
                heartbeat_at = started + max(PULSE_SECONDS, response.delay_ms / 1000)
            if self._outbox and time.monotonic() >= send_at:
                is_backlog = len(self._outbox) > _BATCH_CHANGES
                started = time.monotonic()
                acknowledgement = await self._send_batch()
                send_at = started if is_backlog else started + acknowledgement.delay_ms / 1000
                self._network.traffic.waited_seconds += max(0, send_at - time.monotonic())
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(send_at - time.monotonic() if self._outbox else PULSE_SECONDS):
                        await self._wake_up.wait()

    async def _send_batch(self) -> Acknowledgement:
        network, changes = self._network, self._outbox[:_BATCH_CHANGES]
        last_seqs = {change.assignment: change.seq for change in changes}
        previous_seqs = tuple((assignment, self._sent_seqs.get(assignment, 0)) for assignment in last_seqs)
        body = wire.encode(Batch(self._epoch, changes, previous_seqs))
        network.sending += 1
        network.traffic.most_sending = max(network.traffic.most_sending, network.sending)
        answer = Acknowledgement.model_validate_json(await self._uploader.call("batches", body))
        network.sending -= 1
        network.traffic.batch_changes += len(changes)
        network.traffic.batch_bytes += len(body)
        self._sent_seqs |= last_seqs
        del self._outbox[: len(changes)]
        return answer

    async def _send_heartbeat(self) -> HeartbeatResponse:
        request, changed = self._poll_request, self._heartbeat_due
        self._heartbeat_due = False
        self._written_at_heartbeat = self.written
        active = {plan.assignment.id: "000001:4:0" for plan in self._plans.values()}
        heartbeat = Heartbeat(
            client_version=__version__,
            capture=CaptureStatus(state="streaming", baseline="established", source_position="000001:4:0"),
            heartbeat_number=HeartbeatNumber(
                number=(request.acknowledged_heartbeats or 0) + 1, tag=secrets.token_hex(4), tried_ms=_now_ms()
            ),
            barrier=request.barrier,
            barrier_seq=self._barrier_seq,
            barrier_seqs=self._barrier_seqs,
            config_revision=request.config_revision,
            rules=RulesAnswer(revision=request.rules_revision, active=active) if changed else None,
            backlogs={UP: Backlog(captured=self.written, pending_events=len(self._outbox))} if self.written else {},
        )
        response = HeartbeatResponse.model_validate_json(await self._uploader.call("report", _json(heartbeat)))
        request.acknowledged_heartbeats = heartbeat.heartbeat_number.number
        self.has_sent_heartbeat = True
        return response

    async def _poll_forever(self) -> None:
        while True:
            with suppress(OvertakenCallError):
                line, _, body = (await self._poller.call("news", _json(self._poll_request))).partition(b"\n")
                self._handle_poll_response(PollResponse.model_validate_json(line), body)

    def _handle_poll_response(self, response: PollResponse, body: bytes) -> None:
        """Stores what a poll brought, and asks for a heartbeat if the rules, the config or the barrier have changed."""
        request = self._poll_request
        before = (request.rules_revision, request.config_revision, request.barrier)
        request.results = response.results or request.results
        request.partial_batches = {}
        if response.rules:
            self._plans |= {assignment.rule.name: Plan(assignment) for assignment in response.rules.assignments}
            request.rules_revision = response.rules.revision
            request.last_assignment = max((plan.assignment.id for plan in self._plans.values()), default=0)
        if response.node_config:
            request.config_revision = response.node_config.revision
        if response.barrier != request.barrier:
            request.barrier = response.barrier
            self._barrier_seq = self._seq
            last_seqs = self._sent_seqs | {change.assignment: change.seq for change in self._outbox}
            self._barrier_seqs = {rule: last_seqs.get(plan.assignment.id, 0) for rule, plan in self._plans.items()}
        for fragment in response.fragments:
            commands = wire.decode(body[: fragment.size_bytes]).changes
            body = body[fragment.size_bytes :]
            request.partial_batches[fragment.batch] = fragment.size_bytes
            self.notices += [(*command.key, *command.values) for command in commands]
            progress = ProgressMessage(DOWN, commands[-1].seq, len(commands), _now_ms() - commands[0].committed_ms)
            self._enqueue(control_message(commands[-1].assignment, Operation.PROGRESS, (), progress))
        if before != (request.rules_revision, request.config_revision, request.barrier):
            self._heartbeat_due = True
            self._wake_up.set()
