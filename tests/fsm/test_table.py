import gc
import itertools
import weakref
from dataclasses import dataclass
from pathlib import Path

import pytest
from transitions import MachineError

from kvlink.fsm import TABLE, Event, State, diagram, step

MOVES = {(source, event): target for source, event, target in TABLE}


@dataclass
class Entity:
    state: State


def reachable(state):
    seen = {state}
    for _ in State:
        seen |= {target for source, _, target in TABLE if source in seen}
    return seen


def test_an_entity_makes_the_moves_of_the_table_and_no_others():
    assert len(MOVES) == len(TABLE)
    for state, event in itertools.product(State, Event):
        entity = Entity(state)
        if (state, event) in MOVES:
            step(entity, event)
        else:
            with pytest.raises(MachineError):
                step(entity, event)
        assert entity.state is MOVES.get((state, event), state)


def test_each_state_leads_where_the_design_says():
    onward = {s.name: {t.name for (f, _), t in MOVES.items() if f is s} for s in State}
    assert onward == {
        "Init": {"Idle", "Error"},
        "Idle": {"Probe", "Send", "Destroy", "Error"},
        "Probe": {"Receive", "Destroy", "Error"},
        "Receive": {"Send", "Idle", "Error"},
        "Send": {"Receive", "Idle", "Error"},
        "Error": {"Destroy"},
        "Destroy": set(),
    }


def test_every_state_can_be_reached_and_can_reach_destroy():
    assert reachable(State.Init) == set(State)
    assert all(State.Destroy in reachable(state) for state in State)


def test_the_machine_keeps_no_entity_alive():
    entity = Entity(State.Init)
    step(entity, Event.greet)
    watched = weakref.ref(entity)
    del entity
    gc.collect()
    assert watched() is None


def test_the_diagram_draws_every_move():
    arrows = dict(line.strip().split(": ") for line in diagram().splitlines() if ": " in line)
    drawn = {(arrow, event) for arrow, events in arrows.items() for event in events.split(", ")}
    assert drawn == {(f"{a.name} --> {b.name}", event.value) for a, event, b in TABLE}


def test_the_architecture_page_shows_the_diagram_of_the_table():
    assert diagram() in (Path(__file__).parents[2] / "docs/architecture.md").read_text()
