"""Running a table of moves on `transitions`."""

from collections import deque
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple, Protocol

from transitions import Event, EventData, Machine, MachineError, Transition


class Row(NamedTuple):
    """Of the rows for one state and event, the first whose guard passes is taken.

    `guard` and `action` name methods of the model. The action runs as it enters `target`.
    """

    source: StrEnum
    event: StrEnum
    target: StrEnum
    action: str = ""
    guard: str = ""


class Model(Protocol):
    state: Any
    history: deque[Row]  # its last moves


class _Move(Transition):
    """Stock `execute` spends two thirds of a step looking for kinds of callback that we lack."""

    def __init__(self, *args: Any, row: Row) -> None:
        super().__init__(*args)
        self._row = row

    def execute(self, event_data: EventData) -> bool:
        model: Any = event_data.model
        for guard in self.conditions:
            if not getattr(model, guard.func)():  # type: ignore[arg-type]
                return False
        model.state = self._row.target
        model.history.append(self._row)
        for action in self.after:
            getattr(model, action)()  # type: ignore[arg-type]
        return True


class _Trigger(Event):
    """Stock `trigger` makes twenty calls for queues, logs and hooks, nine times in a small pull."""

    def trigger(self, model: Any, *args: Any, **kwargs: Any) -> bool:
        data = EventData(None, self, self.machine, model, args, kwargs)
        return any(move.execute(data) for move in self.transitions.get(model.state, ()))


class _Machine(Machine):
    transition_cls, event_cls = _Move, _Trigger


class Table:
    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        states = list({str(state): None for row in rows for state in (row.source, row.target)})
        # One machine for all models: `add_model` would keep each alive.
        machine = _Machine(model=None, states=states, initial=states[0], auto_transitions=False)
        for row in rows:
            guard, action = row.guard or None, row.action or None
            source, target = str(row.source), str(row.target)
            machine.add_transition(row.event, source, target, guard, after=action, row=row)
        self._events = machine.events

    def step(self, model: Model, event: StrEnum) -> None:
        """Move `model`, or raise `MachineError` if no row lets it."""
        if event not in self._events or not self._events[event].trigger(model):
            raise MachineError(f"{event} is refused in {model.state}")


def quote(history: Iterable[Row]) -> str:
    return ", ".join(f"{row.event} -> {row.target}" for row in history)
