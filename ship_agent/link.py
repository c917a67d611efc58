"""HTTPS calls to the gateway. The ship opens every connection."""

import secrets
import ssl
from typing import TypeVar
from uuid import uuid4

import httpx
from pydantic import BaseModel

from hawser import __version__
from hawser.core.errors import HawserError, InvalidInputError
from hawser.core.governance import Governance
from hawser.core.protocol import LONG_POLL_SECONDS, PREFIX, Enrolment, Identity, Known, News, NewToken
from hawser.settings import ShipSettings
from ship_agent.clock import Clock
from ship_agent.facts import Credentials
from ship_agent.meter import Meter
from ship_agent.state import State

_Answer = TypeVar("_Answer", bound=BaseModel)
_SLOWEST_BYTES_PER_SECOND = 500


class LinkError(HawserError):
    pass


class RefusedError(LinkError):
    """The gateway answered, and said no."""


class Link:
    def __init__(self, settings: ShipSettings, state: State, clock: Clock | None = None) -> None:
        try:
            tls = ssl.create_default_context(cafile=settings.ca_file)
        except OSError as error:
            raise InvalidInputError(f"Cannot read the certificate in {settings.ca_file}: {error}") from None
        self._state, self.meter = state, Meter(clock or Clock())
        self.meter.obey(state.get(Governance).settings)
        self._url = settings.gateway_url.rstrip("/")
        self._client = httpx.AsyncClient(verify=tls, limits=httpx.Limits(keepalive_expiry=120))
        # Every byte is paid for.
        self._client.headers.clear()

    async def aclose(self) -> None:
        await self._client.aclose()
        self.meter.save(self._state)

    async def call(self, path: str, body: BaseModel | bytes, answer: type[_Answer]) -> _Answer:
        return (await self._exchange(path, body, answer))[0]

    async def listen(self, known: Known) -> tuple[News, bytes]:
        """The news, and the bytes of the slices that come with it."""
        return await self._exchange("news", known, News)

    async def _exchange(self, path: str, body: BaseModel | bytes, answer: type[_Answer]) -> tuple[_Answer, bytes]:
        content = body if isinstance(body, bytes) else body.model_dump_json(exclude_defaults=True).encode()
        token = self._state.get(Credentials).token
        seconds = LONG_POLL_SECONDS + 20 + len(content) / _SLOWEST_BYTES_PER_SECOND
        await self.meter.before_asking()
        try:
            response = await self._client.post(
                f"{self._url}{PREFIX}/{path}",
                content=content,
                headers={"authorization": f"Bearer {token}"} if token else {},
                timeout=httpx.Timeout(seconds, connect=20),
                extensions={"trace": self.meter.watch},
            )
        except (httpx.HTTPError, ssl.SSLError) as error:
            raise LinkError(f"No answer from the shore at {self._url}: {str(error) or type(error).__name__}") from None
        try:
            if response.is_success:
                line, _, rest = response.content.partition(b"\n")
                return answer.model_validate_json(line), rest
            raise RefusedError(f"The shore refused: {response.json()['error']}"[:1000])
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

    async def rotate(self) -> None:
        """The shore keeps the old token until the new one is first used."""
        credentials = self._next_token()
        self._adopt(credentials, await self.call("token", NewToken(token=credentials.next_token), Identity))
