"""Words a backlog's figures and an alert as sentences. It imports no model, so that `hawser status` starts fast."""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING

from hawser.core.base.errors import full_stop
from hawser.core.base.units import format_duration, format_size, plural

if TYPE_CHECKING:
    from hawser.core.link.backlog_stats import BacklogFigures
    from hawser.core.operator.alerts import Trouble


def describe_alert(condition: Trouble) -> str:
    where = ", ".join(filter(None, (condition.node or "shore", condition.rule)))
    return f"{condition.title} ({where}): {full_stop(condition.message)} {condition.next_step}"


def describe_backlog(figures: BacklogFigures, now: datetime) -> list[str]:
    """Returns lines of text about a backlog. Figures that are zero or unknown are left out."""
    lines = [_describe_pending(figures, now), _describe_eta(figures, now)] if figures.pending_events else []
    if window := figures.dataset_window:
        outside = f"{plural(figures.outside_events, 'change')} ({format_size(figures.outside_bytes)})"
        lines.append(f"Dataset window {window.start} to {window.end}; {outside} outside it, not synced.")
    if figures.expired:
        lines.append(f"{plural(figures.expired, 'change')} expired by approval, not synced.")
    if figures.merged:
        lines.append(f"{plural(figures.merged, 'change')} merged into others.")
    return lines


def _describe_pending(figures: BacklogFigures, now: datetime) -> str:
    text = f"About {format_size(figures.compressed_bytes)} compressed, {format_size(figures.queue_bytes)} in the queue"
    if figures.as_of:
        text += f", sampled {format_duration((now - figures.as_of).total_seconds())} ago"
    if figures.oldest_business_time:
        text += f". Business time {figures.oldest_business_time} to {figures.newest_business_time}"
    return f"{text}."


def _describe_eta(figures: BacklogFigures, now: datetime) -> str:
    if not figures.eta:
        return f"ETA: {figures.eta_basis}"
    span = " to ".join(format_duration((moment - now).total_seconds()) for moment in figures.eta)
    return f"ETA: {span}. {figures.eta_basis}"
