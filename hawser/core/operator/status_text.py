"""Puts a backlog's figures and an alert into sentences. It imports no model, so that `hawser status` starts fast."""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING

from hawser.core.base.units import counted, format_duration, format_size

if TYPE_CHECKING:
    from hawser.core.link.backlog_stats import Figures
    from hawser.core.operator.alerts import Trouble


def describe_alert(trouble: Trouble) -> str:
    where = ", ".join(filter(None, (trouble.node or "shore", trouble.rule)))
    return f"{trouble.title} ({where}): {trouble.message} {trouble.next_step}"


def describe(figures: Figures, now: datetime) -> list[str]:
    """In sentences, the figures that have something to say."""
    lines = []
    if figures.pending_events:
        age = f", sampled {format_duration((now - figures.as_of).total_seconds())} ago" if figures.as_of else ""
        times = (
            figures.oldest_business_time
            and f" Business time {figures.oldest_business_time} to {figures.newest_business_time}."
        )
        sizes = (
            f"About {format_size(figures.compressed_bytes)} compressed, {format_size(figures.queue_bytes)} in the queue"
        )
        span = figures.eta and " to ".join(format_duration((each - now).total_seconds()) for each in figures.eta)
        lines += [f"{sizes}{age}.{times or ''}", f"ETA: {f'{span}. ' if span else ''}{figures.eta_basis}"]
    if window := figures.dataset_window:
        outside = f"{counted(figures.outside_events, 'change')} ({format_size(figures.outside_bytes)})"
        lines.append(f"Dataset window {window.start} to {window.end}; {outside} outside it, not synced.")
    if figures.expired:
        lines.append(f"{counted(figures.expired, 'change')} expired by approval, not synced.")
    if figures.merged:
        lines.append(f"{counted(figures.merged, 'change')} merged into others.")
    return lines
