"""Reads workflow histories as an operator does in Temporal's UI, and records them for the replay tests."""

import json
import os
import re
import socket

from tests import ROOT

HISTORIES = ROOT / "tests/histories"


def transitions(history):
    """Returns the key and the text of each entry that the workflow has added to its memo, in order."""
    return [
        (key.partition(" ")[2], text)
        for event in history.events
        for key, payload in event.workflow_properties_modified_event_attributes.upserted_memo.fields.items()
        if payload.data and (text := json.loads(payload.data))
    ]


def states(history):
    return [state for state, _ in transitions(history)]


def steps(history):
    """Returns the name and the summary of each step, and its failure's message or None."""
    return [
        (
            json.loads(marker.details["data"].payloads[0].data)["activity_type"],
            json.loads(event.user_metadata.summary.data),
            (marker.failure.cause.message or marker.failure.message) if marker.HasField("failure") else None,
        )
        for event in history.events
        if (marker := event.marker_recorded_event_attributes).marker_name == "core_local_activity"
    ]


def signals(history):
    return [
        name for event in history.events if (name := event.workflow_execution_signaled_event_attributes.signal_name)
    ]


def record(name, history):
    """Writes the history to tests/histories, one event a line, if HAWSER_RECORD_HISTORIES is set."""
    if os.environ.get("HAWSER_RECORD_HISTORIES"):
        events = ",\n".join(json.dumps(event, separators=(",", ":")) for event in history.to_json_dict()["events"])
        # A stack trace names the folders of the machine that ran it.
        events = re.sub(r'"stackTrace":"(?:\\.|[^"\\])*"', '"stackTrace":""', events)
        path = HISTORIES / f"{name}.json"
        path.parent.mkdir(exist_ok=True)
        path.write_text(f'{{"events":[\n{events}\n]}}\n'.replace(f"@{socket.gethostname()}", "@shore"))
