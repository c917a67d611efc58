"""HTTPS calls to the gateway. The ship opens every connection."""

import secrets
import ssl
from collections.abc import Callable
from typing import TypeVar
from uuid import uuid4

import httpx
import orjson
from pydantic import BaseModel

from hawser import __version__
from hawser.clock import Clock
from hawser.core.base.errors import HawserError, InvalidInputError
from hawser.core.base.units import format_size
from hawser.core.link.node_config import NodeConfig
from hawser.core.link.protocol import (
    LONG_POLL_SECONDS,
    PREFIX,
    Enrolment,
    Identity,
    MarkerCount,
    NextShipToken,
    PollRequest,
    PollResponse,
)
from hawser.settings import ShipSettings
from ship_agent.link.meter import Meter
from ship_agent.storage.records import Credentials, PendingRecovery
from ship_agent.storage.state import ShipState

_Answer = TypeVar("_Answer", bound=BaseModel)
_SLOWEST_BYTES_PER_SECOND = 500
"""A call's timeout leaves room to upload its body at this rate."""
_MAX_ANSWER_BYTES = 32 << 20


class LinkError(HawserError):
    """A call to the gateway has failed."""


class RefusedError(LinkError):
    """The gateway has answered a call with an error."""


class LockedOutError(RefusedError):
    """The gateway does not know the ship's token or its enrolment code."""


class StalePollError(RefusedError):
    """The gateway has had later heartbeats from this ship than the poll names."""


_REFUSALS = {401: LockedOutError, 409: StalePollError}


def _https_client(settings: ShipSettings) -> httpx.AsyncClient:
    try:
        tls = ssl.create_default_context(cafile=settings.ca_file)
    except OSError as error:
        raise InvalidInputError(f"Cannot read the certificate in {settings.ca_file}: {error}") from None
    return httpx.AsyncClient(verify=tls, limits=httpx.Limits(keepalive_expiry=120))


def _describe_failure(error: Exception) -> str:
    reason = str(error) or type(error).__name__
    if "CERTIFICATE_VERIFY_FAILED" in reason:
        return f"{reason}. Check the ship's clock, and its ca_file"
    return reason


class Link:
    """The ship's HTTP client for the gateway. It also enrols the ship, and rotates its token."""

    def __init__(
        self,
        settings: ShipSettings,
        state: ShipState,
        clock: Clock | None = None,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._state = state
        self.meter = Meter(clock or Clock())
        self.meter.set_limits(state.get(NodeConfig).settings)
        self._url = settings.gateway_url.rstrip("/")
        self._client = httpx.AsyncClient(transport=transport) if transport else _https_client(settings)
        # Every byte on the link is paid for, so no default header is sent.
        self._client.headers.clear()

    async def aclose(self) -> None:
        await self._client.aclose()
        self.meter.save(self._state)

    async def call(self, path: str, body: BaseModel | bytes, answer_type: type[_Answer]) -> _Answer:
        """Posts the body to a path of the gateway, and returns the answer. Raises LinkError on any failure."""
        answer, _ = await self._exchange(path, body, answer_type)
        return answer

    async def listen(
        self, request: PollRequest, on_head: Callable[[PollResponse], None] | None = None
    ) -> tuple[PollResponse, bytes]:
        """Sends a poll, and returns the response and its fragments' bytes. `on_head` gets the response before those."""
        return await self._exchange("news", request, PollResponse, on_head)

    async def _exchange(
        self,
        path: str,
        body: BaseModel | bytes,
        answer_type: type[_Answer],
        on_head: Callable[[_Answer], None] | None = None,
    ) -> tuple[_Answer, bytes]:
        """Makes a call, and returns the answer's line of JSON and the bytes after that line."""
        content = body if isinstance(body, bytes) else body.model_dump_json(exclude_defaults=True).encode()
        token = self._state.get(Credentials).token
        timeout_seconds = LONG_POLL_SECONDS + 20 + len(content) / _SLOWEST_BYTES_PER_SECOND
        await self.meter.wait_for_download_credit()
        try:
            async with self._client.stream(
                "POST",
                f"{self._url}{PREFIX}/{path}",
                content=content,
                headers={"authorization": f"Bearer {token}"} if token else {},
                timeout=httpx.Timeout(timeout_seconds, connect=20),
                extensions={"trace": self.meter.trace},
            ) as response:
                received, head = bytearray(), None
                # The body is read raw: the shore compresses its batches itself, and uses no content encoding.
                async for chunk in response.aiter_raw():
                    received += chunk
                    if len(received) > _MAX_ANSWER_BYTES:
                        raise LinkError(f"{self._url} gave an answer of over {format_size(_MAX_ANSWER_BYTES)}")
                    if head is None and on_head and b"\n" in chunk:
                        head = self._parse(response, received, answer_type)
                        on_head(head)
        except (httpx.HTTPError, ssl.SSLError) as error:
            raise LinkError(f"No answer from the shore at {self._url}: {_describe_failure(error)}") from None
        return head or self._parse(response, received, answer_type), bytes(received.partition(b"\n")[2])

    def _parse(self, response: httpx.Response, received: bytearray, answer_type: type[_Answer]) -> _Answer:
        """Returns the first line of a successful response as `answer_type`, and raises for any other response."""
        try:
            if response.is_success:
                return answer_type.model_validate_json(received.partition(b"\n")[0])
            error_type = _REFUSALS.get(response.status_code, RefusedError)
            raise error_type(f"The shore refused: {orjson.loads(received)['error']}"[:1000])
        except (ValueError, LookupError, TypeError):
            raise LinkError(f"{self._url} gave HTTP {response.status_code}, and no answer of Hawser's") from None

    def _prepare_next_token(self) -> Credentials:
        """Stores a new token before it is sent, or keeps that of an earlier try. Returns the credentials."""
        credentials = self._state.get(Credentials)
        credentials.state_id = credentials.state_id or uuid4().hex
        credentials.next_token = credentials.next_token or secrets.token_urlsafe(24)
        self._state.put(credentials)
        return credentials

    def _adopt_next_token(self, credentials: Credentials, identity: Identity) -> None:
        update = {"token": credentials.next_token, "next_token": "", **identity.model_dump()}
        self._state.put(credentials.model_copy(update=update))

    async def enrol(self, code: str) -> Identity:
        """Registers a new token with a one-time code, and stores the identity that the shore returns."""
        credentials = self._prepare_next_token()
        enrolment = Enrolment(
            code=code.strip(),
            token=credentials.next_token,
            state_id=credentials.state_id,
            node=credentials.node,
            client_version=__version__,
        )
        identity = await self.call("enroll", enrolment, Identity)
        self._adopt_next_token(credentials, identity)
        return identity

    async def enrol_for_new_epoch(self, code: str, markers: MarkerCount) -> Credentials:
        """Asks the shore for a new epoch, and returns credentials that the caller stores as it empties the state."""
        renewal = self._state.get(PendingRecovery)
        renewal.state_id = renewal.state_id or uuid4().hex
        renewal.token = renewal.token or secrets.token_urlsafe(24)
        self._state.put(renewal)
        epoch = self._state.get(Credentials).epoch
        enrolment = Enrolment(
            code=code.strip(),
            token=renewal.token,
            state_id=renewal.state_id,
            client_version=__version__,
            epoch=epoch,
            markers=markers,
        )
        identity = await self.call("enroll", enrolment, Identity)
        return Credentials(state_id=renewal.state_id, token=renewal.token, **identity.model_dump())

    async def rotate_token(self) -> None:
        """Replaces the ship's token. The shore accepts the old one until the new one is first used."""
        credentials = self._prepare_next_token()
        identity = await self.call("token", NextShipToken(token=credentials.next_token), Identity)
        self._adopt_next_token(credentials, identity)
