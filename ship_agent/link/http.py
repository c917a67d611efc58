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
from ship_agent.link.clock import Clock
from ship_agent.link.meter import Meter
from ship_agent.storage.records import Credentials, Renewal
from ship_agent.storage.state import ShipState

_Answer = TypeVar("_Answer", bound=BaseModel)
_SLOWEST_BYTES_PER_SECOND = 500
_MAX_ANSWER_BYTES = 32 << 20


class LinkError(HawserError):
    pass


class RefusedError(LinkError):
    """The gateway answered, and said no."""


class LockedOutError(RefusedError):
    """It does not know the token or the code."""


class StalePollError(RefusedError):
    """It has had later reports from this ship than the poll knows of."""


_REFUSALS = {401: LockedOutError, 409: StalePollError}


def _https_client(settings: ShipSettings) -> httpx.AsyncClient:
    try:
        tls = ssl.create_default_context(cafile=settings.ca_file)
    except OSError as error:
        raise InvalidInputError(f"Cannot read the certificate in {settings.ca_file}: {error}") from None
    return httpx.AsyncClient(verify=tls, limits=httpx.Limits(keepalive_expiry=120))


class Link:
    def __init__(
        self,
        settings: ShipSettings,
        state: ShipState,
        clock: Clock | None = None,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._state, self.meter = state, Meter(clock or Clock())
        self.meter.obey(state.get(NodeConfig).settings)
        self._url = settings.gateway_url.rstrip("/")
        self._client = httpx.AsyncClient(transport=transport) if transport else _https_client(settings)
        # Every byte is paid for.
        self._client.headers.clear()

    async def aclose(self) -> None:
        await self._client.aclose()
        self.meter.save(self._state)

    async def call(self, path: str, body: BaseModel | bytes, answer: type[_Answer]) -> _Answer:
        return (await self._exchange(path, body, answer))[0]

    async def listen(
        self, known: PollRequest, on_head: Callable[[PollResponse], None] | None = None
    ) -> tuple[PollResponse, bytes]:
        """The news, and the bytes of the slices that come with it. `on_head` gets the news before those."""
        return await self._exchange("news", known, PollResponse, on_head)

    async def _exchange(
        self,
        path: str,
        body: BaseModel | bytes,
        answer: type[_Answer],
        on_head: Callable[[_Answer], None] | None = None,
    ) -> tuple[_Answer, bytes]:
        content = body if isinstance(body, bytes) else body.model_dump_json(exclude_defaults=True).encode()
        token = self._state.get(Credentials).token
        seconds = LONG_POLL_SECONDS + 20 + len(content) / _SLOWEST_BYTES_PER_SECOND
        await self.meter.before_asking()
        try:
            async with self._client.stream(
                "POST",
                f"{self._url}{PREFIX}/{path}",
                content=content,
                headers={"authorization": f"Bearer {token}"} if token else {},
                timeout=httpx.Timeout(seconds, connect=20),
                extensions={"trace": self.meter.watch},
            ) as response:
                answered, head = bytearray(), None
                # Raw, since the shore compresses for itself.
                async for chunk in response.aiter_raw():
                    answered += chunk
                    if len(answered) > _MAX_ANSWER_BYTES:
                        raise LinkError(f"{self._url} gave an answer of over {format_size(_MAX_ANSWER_BYTES)}")
                    if head is None and on_head and b"\n" in chunk:
                        on_head(head := self._parse(response, answered, answer))
        except (httpx.HTTPError, ssl.SSLError) as error:
            why = str(error) or type(error).__name__
            why += ". Check the ship's clock, and its ca_file" * ("CERTIFICATE_VERIFY_FAILED" in why)
            raise LinkError(f"No answer from the shore at {self._url}: {why}") from None
        return head or self._parse(response, answered, answer), bytes(answered.partition(b"\n")[2])

    def _parse(self, response: httpx.Response, answered: bytearray, answer: type[_Answer]) -> _Answer:
        try:
            if response.is_success:
                return answer.model_validate_json(answered.partition(b"\n")[0])
            kind = _REFUSALS.get(response.status_code, RefusedError)
            raise kind(f"The shore refused: {orjson.loads(answered)['error']}"[:1000])
        except (ValueError, LookupError, TypeError):
            raise LinkError(f"{self._url} gave HTTP {response.status_code}, and no answer of Hawser's") from None

    def _next_token(self) -> Credentials:
        credentials = self._state.get(Credentials)
        credentials.state_id = credentials.state_id or uuid4().hex
        credentials.next_token = credentials.next_token or secrets.token_urlsafe(24)
        self._state.put(credentials)
        return credentials

    def _adopt(self, credentials: Credentials, identity: Identity) -> None:
        update = {"token": credentials.next_token, "next_token": "", **identity.model_dump()}
        self._state.put(credentials.model_copy(update=update))

    async def enrol(self, code: str) -> Identity:
        credentials = self._next_token()
        enrolment = Enrolment(
            code=code.strip(),
            token=credentials.next_token,
            state_id=credentials.state_id,
            node=credentials.node,
            client_version=__version__,
        )
        identity = await self.call("enroll", enrolment, Identity)
        self._adopt(credentials, identity)
        return identity

    async def enrol_anew(self, code: str, markers: MarkerCount) -> Credentials:
        """For a new epoch. The caller stores them as it empties the state."""
        renewal = self._state.get(Renewal)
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

    async def rotate(self) -> None:
        """The shore keeps the old token until the new one is first used."""
        credentials = self._next_token()
        self._adopt(credentials, await self.call("token", NextShipToken(token=credentials.next_token), Identity))
