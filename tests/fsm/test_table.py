import gc
import itertools
import weakref
from collections import deque
from pathlib import Path

import pytest
from transitions import MachineError

from kvlink.entity.entity import Asker, Serving
from kvlink.entity.table import WORK
from kvlink.fsm import entity, link
from kvlink.fsm.entity import ASKER, AT_REST, SERVER, Event, State
from kvlink.fsm.link import LINK
from kvlink.link.outbound import Outbound

TABLES = {"asker": (ASKER, entity), "server": (SERVER, entity), "link": (LINK, link)}


class Model:
    """Its guards all answer alike, and its actions are noted."""

    def __init__(self, state, passes=True):
        self.state, self.passes, self.history, self.called = state, passes, deque(), []

    def __getattr__(self, name):
        return lambda: self.called.append(name) or self.passes


def reachable(table, start, without=()):
    found = {start}
    for _ in table.rows:
        found |= {r.target for r in table.rows if r.source in found and r.event not in without}
    return found


@pytest.mark.parametrize("passes", [True, False])
@pytest.mark.parametrize("name", TABLES)
def test_the_first_row_whose_guard_passes_is_taken_and_anything_else_is_refused(name, passes):
    table, module = TABLES[name]
    states = {state for row in table.rows for state in (row.source, row.target)}
    for state, event in itertools.product(states, module.Event):
        model = Model(state, passes)
        rows = [r for r in table.rows if r[:2] == (state, event) and (passes or not r.guard)]
        if rows:
            table.step(model, event)
            assert (model.state, list(model.history)) == (rows[0].target, rows[:1])
            assert not rows[0].action or model.called[-1] == rows[0].action
        else:
            with pytest.raises(MachineError):
                table.step(model, event)
            assert model.state is state and not model.history


@pytest.mark.parametrize(("table", "kind"), [(ASKER, Asker), (SERVER, Serving), (LINK, Outbound)])
def test_every_guard_and_action_exists(table, kind):
    assert all(callable(getattr(kind, name)) for row in table.rows for name in row[3:] if name)


def test_every_state_that_a_thread_drives_has_its_work():
    assert set(WORK) == set(State) - AT_REST - {State.Init}


@pytest.mark.parametrize("table", [ASKER, SERVER])
def test_kv_that_has_begun_to_land_leads_to_idle_only_through_a_confirm(table):
    assert State.Idle in reachable(table, State.ReceiveKV)
    assert State.Idle not in reachable(table, State.ReceiveKV, {Event.Confirm, Event.refused})


def test_every_state_can_be_reached_and_can_reach_its_end():
    used = reachable(ASKER, State.Init) | reachable(SERVER, State.Accepted)
    assert used == set(State) and reachable(LINK, link.State.Down) == set(link.State)
    for table, end in ((ASKER, State.Destroy), (SERVER, State.Destroy), (LINK, link.State.Gone)):
        assert all(end in reachable(table, row.target) for row in table.rows)


def test_the_machine_keeps_no_entity_alive():
    model = Model(State.Init)
    ASKER.step(model, Event.greeted)
    watched = weakref.ref(model)
    del model
    gc.collect()
    assert watched() is None


def test_the_architecture_page_draws_the_tables():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    arrows = {line.strip().split(":")[0] for line in page.splitlines() if " --> " in line}
    moves = {(r.source.group, r.target.group) for r in (*ASKER.rows, *SERVER.rows)}
    moves |= {(row.source, row.target) for row in LINK.rows}
    assert arrows == {f"{a} --> {b}" for a, b in moves if a != b}
