"""How long the ships of a busy fleet wait between their batches."""

from hawser.core.link.throttle import MAX_DELAY_SECONDS, Throttle


def throttle_for(ships, calls_per_second):
    throttle = Throttle(calls_per_second)
    for ship in range(ships):
        throttle.record_call(str(ship), 0)
    return throttle


def test_a_lone_ship_has_no_delay_and_no_delay_exceeds_the_maximum():
    assert [throttle_for(ships, 100).delay_seconds(0) for ships in (0, 1, 501, 10_000)] == [0, 0, 5, MAX_DELAY_SECONDS]


def test_ships_that_obey_their_delays_make_the_allowed_number_of_calls():
    throttle, due, calls = Throttle(100), dict.fromkeys(range(1000), 0.0), []
    for tick in range(1200):
        now = tick / 10
        for ship in [ship for ship, at in due.items() if at <= now]:
            throttle.record_call(str(ship), now)
            due[ship] = now + throttle.delay_seconds(now)
            calls.append(now)
    assert 95 <= sum(at >= 60 for at in calls) / 60 <= 105


def test_ships_that_fell_silent_stop_counting():
    throttle = throttle_for(1001, 100)
    assert throttle.delay_seconds(15) == 10
    throttle.record_call("0", 20)
    assert throttle.delay_seconds(20) == 0
