"""Every legal move of a link entity. docs/architecture.md draws this table."""

from enum import Enum, StrEnum, auto
from typing import Protocol, cast

from transitions import EventData, Machine, Transition


class State(Enum):
    Init = auto()
    Idle = auto()
    Probe = auto()
    Receive = auto()
    Send = auto()
    Error = auto()
    Destroy = auto()


class Event(StrEnum):
    greet = auto()  # the handshake is over
    arrive = auto()  # bytes have come on an idle connection
    request = auto()  # the asker starts one; the server has read its header
    wait = auto()  # a message has gone out, and the other end speaks next
    accept = auto()  # the server holds the blocks, and will send them
    data = auto()  # the KV has gone out, or the offer to read it
    landed = auto()  # the receiver has written it all, and will say so
    confirm = auto()  # the sender held its blocks throughout, and will say so
    reply = auto()
    refuse = auto()
    done = auto()
    fail = auto()
    close = auto()


_LIVE = (State.Init, State.Idle, State.Probe, State.Receive, State.Send)

TABLE: tuple[tuple[State, Event, State], ...] = (
    (State.Init, Event.greet, State.Idle),
    (State.Idle, Event.request, State.Send),
    (State.Idle, Event.arrive, State.Probe),
    (State.Probe, Event.request, State.Receive),
    (State.Send, Event.wait, State.Receive),
    (State.Send, Event.data, State.Receive),
    (State.Receive, Event.accept, State.Send),
    (State.Receive, Event.landed, State.Send),
    (State.Receive, Event.confirm, State.Send),
    (State.Receive, Event.reply, State.Send),
    (State.Receive, Event.refuse, State.Send),
    (State.Send, Event.done, State.Idle),
    (State.Receive, Event.done, State.Idle),
    *((state, Event.fail, State.Error) for state in _LIVE),
    *((state, Event.close, State.Destroy) for state in (State.Idle, State.Probe, State.Error)),
)


class Stateful(Protocol):
    state: State


_STATES = dict(State.__members__)


class _Move(Transition):
    """The table has no guards or callbacks, and looking for them is two thirds of a step."""

    def execute(self, event_data: EventData) -> bool:
        cast(Stateful, event_data.model).state = _STATES[cast(str, self.dest)]
        return True


class _Machine(Machine):
    transition_cls = _Move


# One machine for all entities: `add_model` would keep each alive, and slows as they accumulate.
_machine = _Machine(model=None, states=list(_STATES), initial="Init", auto_transitions=False)
for _source, _event, _target in TABLE:
    _machine.add_transition(_event.value, _source.name, _target.name)


def step(entity: Stateful, event: Event) -> None:
    """Move `entity`, or raise `transitions.MachineError` if the table has no such move."""
    _machine.events[event].trigger(entity)


def diagram() -> str:
    """The table as a Mermaid state diagram."""
    labels: dict[tuple[State, State], list[str]] = {}
    for source, event, target in TABLE:
        labels.setdefault((source, target), []).append(event)
    lines = ["stateDiagram-v2", f"    [*] --> {State.Init.name}"]
    lines += [f"    {a.name} --> {b.name}: {', '.join(on)}" for (a, b), on in labels.items()]
    return "\n".join([*lines, f"    {State.Destroy.name} --> [*]"])
