"""The states of a link entity, and the one table of its legal moves. No I/O."""

from kvlink.fsm.table import TABLE, Event, State, Stateful, diagram, step

__all__ = ["TABLE", "Event", "State", "Stateful", "diagram", "step"]
