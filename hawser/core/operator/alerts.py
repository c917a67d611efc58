"""The kinds of alert, each with its severity, its title and the next step to take. docs/alerts.md has the runbooks."""

from datetime import datetime
from typing import Literal, NamedTuple

from pydantic import BaseModel, computed_field

from hawser.core.operator.status_text import describe_alert

Severity = Literal["critical", "warning", "notice"]
SEVERITIES: tuple[Severity, ...] = ("critical", "warning", "notice")


class Advice(NamedTuple):
    """What an operator is told about one kind of alert condition."""

    severity: Severity
    title: str
    next_step: str


_QUOTA_STEP = "Give the backlog more bandwidth or a wider window, or raise the quota."
ALERTS = {
    "silent_ship": Advice(
        "warning", "Silent ship", "Check its link and its client. On board, `hawser-ship status` says why."
    ),
    "capture_stalled": Advice(
        "critical", "Capture stalled", "On board, run `hawser-ship doctor`, and start what has stopped."
    ),
    "shore_capture": Advice("critical", "Capture stalled", "Run `hawser doctor`, and start what has stopped."),
    "state_copied": Advice("critical", "Ship's state is a copy", "Run `hawser nodes recover` for the ship."),
    "shore_restored": Advice("critical", "Shore was restored", "Run `hawser shore recover`, once for the fleet."),
    "binlog_expiring": Advice(
        "critical", "Binlog about to expire", "Raise binlog_expire_logs_seconds now, then get the capture going."
    ),
    "quota_warning": Advice("warning", "Quota warning", _QUOTA_STEP),
    "quota_hard": Advice("critical", "Hard quota reached", _QUOTA_STEP),
    "shore_quota_warning": Advice("warning", "Quota warning", _QUOTA_STEP),
    "shore_quota_hard": Advice("critical", "Hard quota reached", _QUOTA_STEP),
    "disk_quota_warning": Advice("warning", "Disk nearly full", "Make room on the ship's disk."),
    "disk_quota_hard": Advice("critical", "Disk full", "Make room on the ship's disk."),
    "clock": Advice("warning", "Clock is off", "Set the ship's clock."),
    "keys_not_apart": Advice("critical", "Keys can clash", "Do what the message says, before two sites use one key."),
    "keys_running_out": Advice("warning", "Keys running out", "Make the column a BIGINT on every site."),
    "rule_blocked": Advice("critical", "Rule blocked", "Fix the cause. The rule then resumes by itself."),
    "rule_halted": Advice(
        "critical", "Rule halted", "Run `hawser verify --repair` for the rule. It then resumes by itself."
    ),
    "rejections": Advice("warning", "Changes rejected", "Fix the cause, then resend the rows."),
    "shore_change_rejected": Advice("warning", "Changes rejected", "Fix the cause, then resend the rows."),
    "conflict_overdue": Advice("warning", "Conflict overdue", "Look at both rows, and decide."),
    "delivery_overdue": Advice(
        "warning", "Delivery overdue", "See why the ship has not answered. Its commands are kept."
    ),
    "drift": Advice("warning", "Ends differ", "Look at the keys, then run `hawser verify --repair` for the rule."),
    "trigger_changed_row": Advice(
        "warning", "A trigger changes synced rows", "Fix the trigger, repair the rule, and then verify it."
    ),
    "dataset_window": Advice("warning", "Dataset window not followed", "Fix the cause. It is tried again."),
    "backlog_expiry": Advice("notice", "Backlog expiring", "Tell the data's owner."),
    "certificate_expiring": Advice(
        "warning", "Certificate expiring", "Replace tls_cert_file, and restart the gateway and the api."
    ),
}
# These conditions are not stored or notified as alerts. They are worked out when someone views the fleet.
_OVERVIEW_ONLY = {
    "conflicts": Advice("warning", "Conflicts await a person", "Look at both rows, and decide."),
    "offline": Advice("notice", "Offline", "Nothing is lost: it catches up when its link returns."),
    "paused": Advice("notice", "Transfer paused", "Resume the node when its link may be used again."),
    "not_enrolled": Advice("notice", "Not enrolled", "On board, run `hawser-ship enroll` with its code."),
    "no_worker": Advice("critical", "No worker is running", "Start Temporal and `hawser serve worker`."),
}
ALERT_CONDITIONS = ALERTS | _OVERVIEW_ONLY
_UNKNOWN_KIND = Advice("warning", "Ship alert", "On board, `hawser-ship status` says more.")


def advice(kind: str) -> Advice:
    """Returns the advice for a kind of condition. An unknown kind comes from a newer ship, and gets general advice."""
    return ALERT_CONDITIONS.get(kind, _UNKNOWN_KIND)


class Trouble(BaseModel):
    """An alert condition: a problem on a node, or on the shore if `node` is null, with the next step to take."""

    kind: str
    node: str | None = None
    rule: str | None = None
    message: str

    @computed_field  # type: ignore[prop-decorator]
    @property
    def severity(self) -> Severity:
        return advice(self.kind).severity

    @computed_field  # type: ignore[prop-decorator]
    @property
    def title(self) -> str:
        return advice(self.kind).title

    @computed_field  # type: ignore[prop-decorator]
    @property
    def next_step(self) -> str:
        return advice(self.kind).next_step

    def __str__(self) -> str:
        return describe_alert(self)


class Alert(Trouble):
    """The stored record of an alert condition, with the times at which it was raised and cleared."""

    id: int
    active: bool
    raised_at: datetime
    cleared_at: datetime | None


class Notification(Alert):
    """An alert in a webhook call. `event` says what has just happened to it."""

    event: Literal["opened", "repeated", "cleared"]


class Notifications(BaseModel):
    """The body of a call to the alert webhook."""

    format: Literal[1] = 1
    text: str
    alerts: list[Notification]
