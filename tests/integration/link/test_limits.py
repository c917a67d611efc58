"""The gateway and the API withstand floods of calls, and bombs (see tests/bombs.py), with a cap on their memory."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil

from tests.bombs import BATCHES
from tests.integration.harness.calling import client
from tests.integration.harness.world import eventually


@contextmanager
def capped(world, role):
    """Lets the shore's role take at most 512 MiB more address space during the block."""
    process = world.fleet.process(f"shore/{role}").find()
    unlimited = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + (512 << 20), unlimited[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_AS, unlimited)


@contextmanager
def flood(call, callers):
    """Repeats the call in several threads during the block, and yields a count of the HTTP statuses that come back."""
    answers, stop = Counter(), threading.Event()

    def keep_calling():
        while not stop.is_set():
            answers[call().status_code] += 1

    with ThreadPoolExecutor(callers) as pool:
        running = [pool.submit(keep_calling) for _ in range(callers)]
        try:
            yield answers
        finally:
            stop.set()
    for caller in running:
        caller.result()


def test_the_gateway_refuses_each_bomb_with_an_explanation(world, token):
    with capped(world, "gateway"), client(world, "gateway", token) as ship:
        for make, words in BATCHES.values():
            answer = eventually(
                lambda make=make: (reply := ship.post("/batches", content=make())).status_code != 429 and reply
            )
            assert (answer.status_code, words in answer.json()["error"]) == (422, True)


def test_the_gateway_and_the_api_refuse_a_body_that_is_too_large_or_nested_too_deeply(world, token):
    for role, path, key in (("gateway", "/report", token), ("api", "/v1/rules", world.layout.description()["token"])):
        with capped(world, role), client(world, role, key) as caller:
            deep = b'{"rules":' + b"[" * 400_000
            for body in (deep, iter([b" " * (1 << 20)] * 40)):
                answer = caller.post(path, content=body, headers={"content-type": "application/json"})
                assert answer.status_code in (400, 413, 422), answer.text
                assert answer.json()["error"]


def test_a_ship_that_floods_the_gateway_with_bad_batches_is_rate_limited_while_the_others_sync(world, token):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY)")
    retries, bomb = world.ship_status()["retries"], BATCHES["lists"][0]()
    started, callers = time.monotonic(), 8
    with (
        client(world, "gateway", token) as ship,
        flood(lambda: ship.post("/batches", content=bomb), callers) as answers,
    ):
        eventually(lambda: answers[429] > 20)
        world.fill("x_t", "n", 1000)
        world.assert_equal()
    assert answers.keys() == {422, 429}
    # A bomb costs one second of the ship's rate limit. The ship starts with one second of credit, may owe five,
    # and is charged when a call ends.
    assert answers[422] <= time.monotonic() - started + 1 + 5 + callers
    assert world.ship_status()["retries"] == retries


def test_a_person_with_too_many_open_calls_is_refused_and_nobody_else_is(world):
    hasty, release = client(world, "api", world.add_user("x_hasty", "viewer")), threading.Event()
    hasty.get("/v1/me").raise_for_status()

    def unending():
        yield b"{"
        release.wait(2)

    def keep_open():
        """Keeps one call open. That call may itself be refused while the test's probe is open."""
        while not release.is_set():
            with suppress(httpx.TransportError):
                hasty.post("/v1/barriers/outstanding", content=unending())

    with ThreadPoolExecutor(3) as pool:
        for _ in range(3):
            pool.submit(keep_open)
        try:
            refusal = eventually(
                lambda: (reply := hasty.post("/v1/barriers", content=b"{}")).status_code == 429 and reply
            )
            assert (refusal.headers["retry-after"], "too many calls" in refusal.json()["error"]) == ("5", True)
            assert world.node()["online"]
        finally:
            release.set()


def test_a_later_protocol_version_is_refused_with_an_explanation(world, token):
    answer = client(world, "gateway", token).post(f"{world.layout.url('shore/gateway')}/ship/v2/report", json={})
    assert (answer.status_code, "Upgrade the shore" in answer.json()["error"]) == (404, True)


def test_an_older_and_a_newer_client_are_understood(world, token):
    ship, heartbeat = client(world, "gateway", token), {"client_version": "9", "capture": {}}
    for unknown in ({}, {}, {"yet_to_come": [1]}):
        assert ship.post("/report", json=heartbeat | unknown).json().keys() == {"now_ms"}
        ship.post("/news", json={"wait": False} | unknown).raise_for_status()
