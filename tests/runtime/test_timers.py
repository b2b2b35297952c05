import math

from kvlink.runtime.timers import Timers


def fire(timers, now):
    return [action() for action in iter(lambda: timers.pop_due(now), None)]


def test_actions_come_once_in_order_of_time_and_then_of_arrival():
    timers = Timers(lambda: None)
    for when, name in ((3, "c"), (1, "a"), (1, "b"), (9, "d")):
        timers.at(when, lambda name=name: name)
    assert (fire(timers, 0.9), fire(timers, 3), timers.next_due()) == ([], ["a", "b", "c"], 9)
    assert fire(timers, math.inf) == ["d"]


def test_the_sleeper_is_woken_only_for_a_sooner_deadline():
    wakes = []
    timers = Timers(lambda: wakes.append(1))
    counts = [(timers.at(when, list), len(wakes))[1] for when in (5, 7, 2)]
    assert counts == [1, 1, 2]
    fire(timers, 10)
    timers.at(20, list)
    assert len(wakes) == 3


def test_cancelled_actions_never_run_and_do_not_pile_up():
    timers = Timers(lambda: None)
    timers.at(1, lambda: "kept")
    for when in range(2, 10_000):
        timer = timers.at(when, lambda: "cancelled")
        timers.cancel(timer)
        timers.cancel(timer)
    assert len(timers._sorted) == 1
    assert fire(timers, 20_000) == ["kept"]
