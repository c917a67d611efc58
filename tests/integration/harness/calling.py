"""Calls the gateway and the API directly over HTTPS, with no ship client and no CLI."""

import secrets
import ssl
from contextlib import closing

import httpx

from hawser.core.link.protocol import PREFIX
from hawser.settings import ShipSettings
from ship_agent.storage.records import Credentials
from ship_agent.storage.state import ShipState
from tests.integration.harness.world import SHIP


def client(world, role, token=None):
    """Returns an HTTPS client for the shore's role "gateway" or "api"."""
    return httpx.Client(
        base_url=world.layout.url(f"shore/{role}") + (PREFIX if role == "gateway" else ""),
        verify=ssl.create_default_context(cafile=world.layout.ca_file),
        headers={"authorization": f"Bearer {token}"} if token else {},
        trust_env=False,
        timeout=60,
    )


def ship_token(world):
    """Returns the first ship's token, from its state file."""
    with closing(ShipState(ShipSettings.load(world.layout.config(SHIP)).state_dir)) as state:
        return state.get(Credentials).token


def enrolment(code, state="state"):
    """Returns the body of a request to enrol, with a new token."""
    return {"code": code, "token": secrets.token_urlsafe(32), "state_id": state, "client_version": "0"}
