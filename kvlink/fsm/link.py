"""Every legal move of a link. One that a peer made starts Up, and never comes back."""

from enum import StrEnum, auto

from kvlink.fsm.machine import Row, Table


class State(StrEnum):
    Connecting = "Connecting"
    Up = "Up"
    Down = "Down"  # until the next try
    Unlinking = "Unlinking"  # it takes no new transfers, and goes when the last has ended
    Gone = "Gone"


class Event(StrEnum):
    connect = auto()
    connected = auto()
    lost = auto()
    unlink = auto()
    stay = auto()  # whoever was unlinking it has given up
    close = auto()


S, E = State, Event

LINK = Table(
    (
        Row(S.Down, E.connect, S.Connecting, "dial"),
        Row(S.Connecting, E.connected, S.Up, "come_up"),
        Row(S.Unlinking, E.connected, S.Unlinking, "come_up"),
        Row(S.Connecting, E.lost, S.Down, "go_down", guard="comes_back"),
        Row(S.Up, E.lost, S.Down, "go_down", guard="comes_back"),
        *(Row(state, E.lost, S.Gone, "leave") for state in (S.Connecting, S.Up, S.Unlinking)),
        *(Row(state, E.unlink, S.Unlinking) for state in (S.Connecting, S.Up, S.Unlinking)),
        Row(S.Down, E.unlink, S.Gone, "leave"),
        Row(S.Unlinking, E.stay, S.Up, guard="is_up"),
        Row(S.Unlinking, E.stay, S.Connecting),
        *(Row(state, E.close, S.Gone, "leave") for state in State if state is not S.Gone),
    )
)
