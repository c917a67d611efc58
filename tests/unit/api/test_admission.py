"""The middleware that limits each token's rate of calls."""

import asyncio

import httpx
from fastapi import Request, Response

from api.http.admission import Admission, mark_authenticated

CALLERS = 8


async def test_first_calls_that_arrive_together_are_all_charged_to_their_token():
    together = asyncio.Barrier(CALLERS)
    arrived = []

    async def refuse_as_invalid(scope, receive, send):
        arrived.append(scope)
        if len(arrived) <= CALLERS:
            await together.wait()
        mark_authenticated(Request(scope))
        await Response(status_code=422)(scope, receive, send)

    # Each invalid call uses about three seconds of the token's rate. A token that is five seconds in debt is refused.
    app = Admission(refuse_as_invalid, limit_bytes=1000, calls_per_second=100, invalid_call_cost=300)
    options = {"base_url": "http://gateway", "headers": {"authorization": "Bearer x"}}
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), **options) as ship:
        first = await asyncio.gather(*(ship.post("/batches") for _ in range(CALLERS)))
        assert {answer.status_code for answer in first} == {422}
        assert (await ship.post("/batches")).status_code == 429
