"""How long a busy fleet rests between its batches."""

from hawser.core.link.throttle import MAX_DELAY_SECONDS, Throttle


def seen(ships, turns_per_second):
    crowd = Throttle(turns_per_second)
    for ship in range(ships):
        crowd.see(str(ship), 0)
    return crowd


def test_a_lone_ship_never_rests_and_no_ship_beyond_the_longest_rest():
    assert [seen(ships, 100).delay_seconds(0) for ships in (0, 1, 501, 10_000)] == [0, 0, 5, MAX_DELAY_SECONDS]


def test_ships_that_rest_as_told_take_the_turns_that_there_are():
    crowd, due, turns = Throttle(100), dict.fromkeys(range(1000), 0.0), []
    for tick in range(1200):
        now = tick / 10
        for ship in [ship for ship, at in due.items() if at <= now]:
            crowd.see(str(ship), now)
            due[ship] = now + crowd.delay_seconds(now)
            turns.append(now)
    assert 95 <= sum(at >= 60 for at in turns) / 60 <= 105


def test_ships_that_fell_silent_stop_counting():
    crowd = seen(1001, 100)
    assert crowd.delay_seconds(15) == 10
    crowd.see("0", 20)
    assert crowd.delay_seconds(20) == 0
