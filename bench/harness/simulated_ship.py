"""A ship with no database, which speaks the real protocol: it uploads, polls, answers commands and reports."""

import asyncio
import secrets
import time
from contextlib import suppress

from pydantic import BaseModel

from bench.harness.gateway_caller import GatewayCaller, OvertakenCallError, Sea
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
from hawser.core.rules.mapping import Draft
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
_STATE = 4
_BATCH_CHANGES = 1000


def _json(message: BaseModel) -> bytes:
    return message.model_dump_json(exclude_defaults=True).encode()


def _now_ms() -> int:
    return int(time.time() * 1000)


class SimulatedShip:
    """It has one batch in flight, where the ship client may have four."""

    def __init__(self, sea: Sea, number: int) -> None:
        self._sea, self.number, self.node = sea, number, f"sim-{number}"
        self._talker, self._listener = GatewayCaller(sea), GatewayCaller(sea)
        self._known, self._epoch = (
            PollRequest(level=CLIENT_LEVEL, reports=0, limit_bytes=1 << 16, last_chunk_request=0),
            0,
        )
        self._plans: dict[str, Plan] = {}
        self._outbox: list[Change] = []
        self._marks: dict[int, int] = {}
        self._seq = self._barrier_seq = 0
        self._barrier_seqs: dict[str, int] = {}
        self._row: Row = ()
        self._due, self._report_due, self._told = asyncio.Event(), True, 0
        self.written = 0
        self.inserted_at: list[float] = []
        self.notices: list[Row] = []
        self.has_reported = False

    def drop(self) -> None:
        self._talker.drop()
        self._listener.drop()

    async def run(self, code: str) -> None:
        token = secrets.token_urlsafe(24)
        enrolment = Enrolment(code=code, token=token, state_id=self.node, client_version=__version__)
        self._epoch = Identity.model_validate_json(await self._talker.call("enroll", _json(enrolment))).epoch
        self._talker.token = self._listener.token = token
        await asyncio.gather(self._talk(), self._listen())

    def write(self) -> None:
        """Inserts and updates in turn. An update that took effect twice would be a conflict."""
        plan, random, before = self._plans[UP], self._sea.random, self._row
        if self.written % 2:
            self._row = (*before[:_STATE], "confirmed", *before[_STATE + 1 :])
            draft = Draft(Operation.UPDATE, before[:2], (_STATE,), ("confirmed",), plan.digest(before))
        else:
            place = round(random.uniform(-60, 60), 5), round(random.uniform(-180, 180), 5)
            self._row = (self.number, len(self.inserted_at), *place, "reported", f"Wind {random.randrange(40)} knots")
            self.inserted_at.append(time.monotonic())
            draft = Draft(Operation.INSERT, self._row[:2], plan.beyond_key, self._row[2:])
        self.written += 1
        self._post(Change(0, plan.assignment.id, *draft[:5], (), 0, *draft[5:]))

    def _post(self, change: Change) -> None:
        self._seq += 1
        self._outbox.append(change._replace(seq=self._seq, position=(1, 500 * self._seq, 0), committed_ms=_now_ms()))
        if len(self._outbox) == 1:
            self._due.set()

    async def _talk(self) -> None:
        """It rests as the ship client does."""
        report_at = send_at = 0.0
        while True:
            self._due.clear()
            if self._report_due or (self._told != self.written and time.monotonic() > report_at):
                report_at = time.monotonic() + max(PULSE_SECONDS, (await self._report()).delay_ms / 1000)
            if self._outbox and time.monotonic() >= send_at:
                is_backlog = len(self._outbox) > _BATCH_CHANGES
                send_at = time.monotonic() + (await self._send()).delay_ms / 1000 * (not is_backlog)
                self._sea.traffic.resting_seconds += max(0, send_at - time.monotonic())
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(send_at - time.monotonic() if self._outbox else PULSE_SECONDS):
                        await self._due.wait()

    async def _send(self) -> Acknowledgement:
        sea, changes = self._sea, self._outbox[:_BATCH_CHANGES]
        ends = {change.assignment: change.seq for change in changes}
        body = wire.encode(Batch(self._epoch, changes, tuple((it, self._marks.get(it, 0)) for it in ends)))
        sea.sending += 1
        sea.traffic.most_sending = max(sea.traffic.most_sending, sea.sending)
        answer = Acknowledgement.model_validate_json(await self._talker.call("batches", body))
        sea.sending -= 1
        sea.traffic.batch_changes += len(changes)
        sea.traffic.batch_bytes += len(body)
        self._marks |= ends
        del self._outbox[: len(changes)]
        return answer

    async def _report(self) -> HeartbeatResponse:
        known, changed = self._known, self._report_due
        self._report_due, self._told = False, self.written
        active = {plan.assignment.id: "000001:4:0" for plan in self._plans.values()}
        report = Heartbeat(
            client_version=__version__,
            capture=CaptureStatus(state="streaming", baseline="established", source_position="000001:4:0"),
            heartbeat_number=HeartbeatNumber(
                number=(known.reports or 0) + 1, tag=secrets.token_hex(4), tried_ms=_now_ms()
            ),
            barrier=known.barrier,
            barrier_seq=self._barrier_seq,
            barrier_seqs=self._barrier_seqs,
            config_revision=known.config_revision,
            rules=RulesAnswer(revision=known.rules_revision, active=active) if changed else None,
            backlogs={UP: Backlog(captured=self.written, pending_events=len(self._outbox))} if self.written else {},
        )
        receipt = HeartbeatResponse.model_validate_json(await self._talker.call("report", _json(report)))
        known.reports, self.has_reported = report.heartbeat_number.number, True
        return receipt

    async def _listen(self) -> None:
        while True:
            with suppress(OvertakenCallError):
                line, _, body = (await self._listener.call("news", _json(self._known))).partition(b"\n")
                self._hear(PollResponse.model_validate_json(line), body)

    def _hear(self, news: PollResponse, body: bytes) -> None:
        known, before = self._known, (self._known.rules_revision, self._known.config_revision, self._known.barrier)
        known.results, known.partial_batches = news.results or known.results, {}
        if news.rules:
            self._plans |= {each.rule.name: Plan(each) for each in news.rules.assignments}
            known.rules_revision = news.rules.revision
            known.last_assignment = max((plan.assignment.id for plan in self._plans.values()), default=0)
        if news.node_config:
            known.config_revision = news.node_config.revision
        if news.barrier != known.barrier:
            known.barrier, self._barrier_seq = news.barrier, self._seq
            ends = self._marks | {change.assignment: change.seq for change in self._outbox}
            self._barrier_seqs = {rule: ends.get(plan.assignment.id, 0) for rule, plan in self._plans.items()}
        for each in news.fragments:
            commands, body = wire.decode(body[: each.size_bytes]).changes, body[each.size_bytes :]
            known.partial_batches[each.batch] = each.size_bytes
            self.notices += [(*command.key, *command.values) for command in commands]
            progress = ProgressMessage(DOWN, commands[-1].seq, len(commands), _now_ms() - commands[0].committed_ms)
            self._post(control_message(commands[-1].assignment, Operation.PROGRESS, (), progress))
        if before != (known.rules_revision, known.config_revision, known.barrier):
            self._report_due = True
            self._due.set()
