"""The model of a ship's link to the real gateway. It drops, repeats, delays and reorders requests and responses."""

import asyncio

import httpx

from tests.chaos.simulation.world import current_process


class Link(httpx.AsyncBaseTransport):
    """An httpx transport that carries one ship's requests to the gateway's ASGI application."""

    def __init__(self, world, ship, gateway):
        """`gateway` is a function that returns the gateway's current process and its application."""
        self._world, self._ship, self._gateway, self.down_until = world, ship, gateway, 0
        self._delay_seconds, self._bytes_per_second = (
            world.random.choice([0.02, 0.3]),
            world.random.choice([2000, 100_000]),
        )
        self._fault_chance = world.random.choice([0, 0.02, 0.1])

    def _happens(self, fault, request):
        """Decides whether this fault hits the request or its response, and records the fault if so."""
        if happens := self._world.chance(self._fault_chance):
            self._world.fault(fault, f"{self._ship} {request.url.path}")
        return happens

    def _deliver_later(self, request, body, arrive, *arguments):
        """Calls `arrive` after the time that `body` takes to cross the link."""
        seconds = self._delay_seconds * self._world.random.uniform(1, 2) + len(body) / self._bytes_per_second
        seconds += self._world.random.expovariate(0.3) if self._happens("delay", request) else 0
        asyncio.get_running_loop().call_later(seconds, arrive, *arguments)

    def _is_lost(self, request, pending):
        """Decides whether a request or its response is lost.

        Usually the connection then breaks at once. Sometimes it is left half open, and the ship waits for its timeout.
        """
        lost = self._world.now() < self.down_until or self._happens("drop", request)
        if lost and not self._world.chance(0.05):
            _resolve(pending, None)
        return lost

    async def handle_async_request(self, request):
        current_process.get().require_alive()
        pending = asyncio.get_running_loop().create_future()
        self._deliver_later(request, request.content, self._arrive, request, pending)
        if self._happens("repeat", request):
            later = self._world.random.expovariate(0.3)
            asyncio.get_running_loop().call_later(later, self._arrive, request, pending.get_loop().create_future())
        try:
            response = await asyncio.wait_for(pending, request.extensions["timeout"]["read"])
        except TimeoutError:
            response = None
        if response is None:
            raise httpx.ReadError("as simulated")
        return response

    def _arrive(self, request, pending):
        """Passes a request that has crossed the link to the gateway, unless the request is lost or the gateway dead."""
        process, application = self._gateway()
        if not process.alive:
            _resolve(pending, None)
        elif not self._is_lost(request, pending):
            task = process.spawn(self._serve(application, request, pending))
            task.add_done_callback(lambda _: task.cancelled() and _resolve(pending, None))

    async def _serve(self, application, request, pending):
        """Runs the request through the ASGI application, and sends the response back over the link."""
        scope = {"type": "http", "asgi": {"spec_version": "2.4"}, "method": request.method, "path": request.url.path}
        scope |= {"query_string": request.url.query, "headers": [(k.lower(), v) for k, v in request.headers.raw]}
        unread, sent = [request.content], []

        async def receive():
            if unread:
                return {"type": "http.request", "body": unread.pop()}
            return {"type": "http.disconnect" if pending.done() else "http.request"}

        async def send(message):
            sent.append(message)

        await application(scope, receive, send)
        body = b"".join(message["body"] for message in sent[1:])
        self._world.note(f"{self._ship} {request.url.path} {sent[0]['status']} {len(request.content)} {len(body)}")

        def arrive():
            if not self._is_lost(request, pending):
                _resolve(pending, httpx.Response(sent[0]["status"], stream=httpx.ByteStream(body)))

        self._deliver_later(request, body, arrive)


def _resolve(pending, response):
    """Completes the ship's pending request, unless it has ended. A response of None means a broken connection."""
    if not pending.done():
        pending.set_result(response)
