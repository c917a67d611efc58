"""How long a busy fleet rests between its batches."""

from hawser.core.link.throttle import MAX_REST_SECONDS, Crowd


def seen(ships, turns_per_second):
    crowd = Crowd(turns_per_second)
    for ship in range(ships):
        crowd.see(str(ship), 0)
    return crowd


def test_a_lone_ship_never_rests_and_no_ship_beyond_the_longest_rest():
    assert [seen(ships, 100).rest_seconds(0) for ships in (0, 1, 501, 10_000)] == [0, 0, 5, MAX_REST_SECONDS]


def test_ships_that_rest_as_told_take_the_turns_that_there_are():
    crowd, due, turns = Crowd(100), dict.fromkeys(range(1000), 0.0), []
    for tick in range(1200):
        now = tick / 10
        for ship in [ship for ship, at in due.items() if at <= now]:
            crowd.see(str(ship), now)
            due[ship] = now + crowd.rest_seconds(now)
            turns.append(now)
    assert 95 <= sum(at >= 60 for at in turns) / 60 <= 105


def test_ships_that_fell_silent_stop_counting():
    crowd = seen(1001, 100)
    assert crowd.rest_seconds(15) == 10
    crowd.see("0", 20)
    assert crowd.rest_seconds(20) == 0
