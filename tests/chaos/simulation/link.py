"""A ship's link to the gateway's own application. It drops, repeats, reorders and delays calls and answers."""

import asyncio

import httpx

from tests.chaos.simulation.world import current


class Link(httpx.AsyncBaseTransport):
    def __init__(self, world, ship, gateway):
        """`gateway` gives the process and its application."""
        self._world, self._ship, self._gateway, self.down_until = world, ship, gateway, 0
        self._delay_seconds, self._rate = world.random.choice([0.02, 0.3]), world.random.choice([2000, 100_000])
        self._mischief = world.random.choice([0, 0.02, 0.1])

    def _happens(self, fault, request):
        if happens := self._world.chance(self._mischief):
            self._world.fault(fault, f"{self._ship} {request.url.path}")
        return happens

    def _travel(self, request, body, arrive, *arguments):
        seconds = self._delay_seconds * self._world.random.uniform(1, 2) + len(body) / self._rate
        seconds += self._world.random.expovariate(0.3) if self._happens("delay", request) else 0
        asyncio.get_running_loop().call_later(seconds, arrive, *arguments)

    def _is_lost(self, request, answer):
        """Mostly the connection breaks. One that is left half open costs the ship its whole timeout."""
        lost = self._world.now() < self.down_until or self._happens("drop", request)
        if lost and not self._world.chance(0.05):
            _settle(answer, None)
        return lost

    async def handle_async_request(self, request):
        current.get().require_life()
        answer = asyncio.get_running_loop().create_future()
        self._travel(request, request.content, self._arrive, request, answer)
        if self._happens("repeat", request):
            later = self._world.random.expovariate(0.3)
            asyncio.get_running_loop().call_later(later, self._arrive, request, answer.get_loop().create_future())
        try:
            response = await asyncio.wait_for(answer, request.extensions["timeout"]["read"])
        except TimeoutError:
            response = None
        if response is None:
            raise httpx.ReadError("as simulated")
        return response

    def _arrive(self, request, answer):
        process, application = self._gateway()
        if not process.alive:
            _settle(answer, None)
        elif not self._is_lost(request, answer):
            task = process.spawn(self._serve(application, request, answer))
            task.add_done_callback(lambda _: task.cancelled() and _settle(answer, None))

    async def _serve(self, application, request, answer):
        scope = {"type": "http", "asgi": {"spec_version": "2.4"}, "method": request.method, "path": request.url.path}
        scope |= {"query_string": request.url.query, "headers": [(k.lower(), v) for k, v in request.headers.raw]}
        unread, sent = [request.content], []

        async def receive():
            if unread:
                return {"type": "http.request", "body": unread.pop()}
            return {"type": "http.disconnect" if answer.done() else "http.request"}

        async def send(message):
            sent.append(message)

        await application(scope, receive, send)
        body = b"".join(message["body"] for message in sent[1:])
        self._world.note(f"{self._ship} {request.url.path} {sent[0]['status']} {len(request.content)} {len(body)}")

        def arrive():
            if not self._is_lost(request, answer):
                _settle(answer, httpx.Response(sent[0]["status"], stream=httpx.ByteStream(body)))

        self._travel(request, body, arrive)


def _settle(answer, response):
    if not answer.done():
        answer.set_result(response)
