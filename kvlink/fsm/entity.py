"""Every legal move of a link entity, which is one connection: one end asks, the other serves.

Send and Receive each have several steps, named for the message that is due. So the table also
fixes the order of messages, and a peer that breaks it is cut off before anything is written.
"""

from enum import StrEnum, auto

from kvlink.fsm.machine import Row, Table


class State(StrEnum):
    Accepted = "Init accepted"  # a stranger has connected, and said nothing yet
    Init = "Init handshake"
    Idle = "Idle"
    Probe = "Probe"
    SendRequest = "Send request"
    SendKV = "Send KV"
    SendLanded = "Send Landed"
    SendConfirm = "Send Confirm"
    SendReply = "Send reply"
    SendOutcome = "Send outcome"
    SendRefusal = "Send refusal"
    ReceiveReply = "Receive reply"
    ReceiveDescription = "Receive description"
    ReceiveHeader = "Receive header"
    ReceiveKV = "Receive KV"
    ReceiveLanded = "Receive Landed"
    ReceiveConfirm = "Receive Confirm"
    ReceiveRefused = "Receive refused KV"
    Error = "Error"
    Destroy = "Destroy"

    @property
    def group(self) -> str:
        """Init, Idle, Probe, Send, Receive, Error or Destroy, as status and metrics show it."""
        return self.value.partition(" ")[0]


class Event(StrEnum):
    """A message that was sent or has come, or else (in lower case) a fact."""

    Request = "Request"  # any that moves no KV
    Reply = "Reply"
    Refusal = "Refusal"
    Fetch = "Fetch"  # asks what a key holds, and for its KV too if that is small
    Fetched = "Fetched"
    Read = "Read"
    Write = "Write"
    Data = "Data"  # heads KV. Once sent, the KV has followed it
    Offer = "Offer"  # a header that lets the receiver read the KV for itself
    Landed = "Landed"
    Confirm = "Confirm"

    greeted = auto()
    job = auto()
    arrived = auto()  # bytes have come
    received = auto()  # the KV has come over the socket
    copied = auto()  # the KV has been read out of the sender's memory
    refused = auto()  # by us, before any KV moved
    unreadable = auto()
    close = auto()
    failed = auto()
    stopped = auto()


S, E = State, Event

_ASKER = (
    Row(S.Idle, E.job, S.SendKV, guard="pushes"),
    Row(S.Idle, E.job, S.SendRequest),
    # A request
    Row(S.SendRequest, E.Request, S.ReceiveReply),
    Row(S.ReceiveReply, E.Reply, S.Idle, "finish", guard="expected"),
    Row(S.ReceiveReply, E.Refusal, S.Idle, "finish"),
    # A pull
    Row(S.SendRequest, E.Fetch, S.ReceiveDescription),
    Row(S.ReceiveDescription, E.Fetched, S.ReceiveKV),
    Row(S.ReceiveDescription, E.Reply, S.Idle, "finish", guard="expected"),
    Row(S.ReceiveDescription, E.Refusal, S.Idle, "finish"),
    Row(S.SendRequest, E.Read, S.ReceiveHeader),
    Row(S.ReceiveHeader, E.Data, S.ReceiveKV),
    Row(S.ReceiveHeader, E.Refusal, S.Idle, "finish"),
    Row(S.ReceiveKV, E.refused, S.ReceiveRefused, guard="bytes_follow"),
    Row(S.ReceiveKV, E.refused, S.Error),
    Row(S.ReceiveRefused, E.Confirm, S.Idle, "finish"),
    Row(S.ReceiveConfirm, E.Confirm, S.Idle, "finish", guard="intact"),
    Row(S.ReceiveConfirm, E.Confirm, S.Error),
    # A push
    Row(S.SendKV, E.Data, S.SendConfirm),
    Row(S.SendKV, E.refused, S.Idle, "finish"),
    Row(S.ReceiveLanded, E.Landed, S.SendConfirm),
    Row(S.ReceiveLanded, E.Refusal, S.Idle, "finish"),
    Row(S.SendConfirm, E.Confirm, S.ReceiveReply),
    Row(S.ReceiveReply, E.Landed, S.Idle, "finish", guard="expected"),
)

_SERVER = (
    Row(S.Accepted, E.arrived, S.Init),
    Row(S.Accepted, E.close, S.Destroy, "destroy"),
    Row(S.Idle, E.arrived, S.Probe),
    Row(S.Probe, E.close, S.Destroy, "destroy"),
    Row(S.Probe, E.unreadable, S.SendRefusal),
    Row(S.SendRefusal, E.Refusal, S.Idle, "rest"),
    # A request
    Row(S.Probe, E.Request, S.SendReply),
    Row(S.SendReply, E.Reply, S.Idle, "rest"),
    Row(S.SendReply, E.refused, S.SendRefusal, "refuse"),
    # A pull
    Row(S.Probe, E.Fetch, S.SendKV, guard="takes_job"),
    Row(S.Probe, E.Fetch, S.SendReply),
    Row(S.Probe, E.Read, S.SendKV, guard="takes_job"),
    Row(S.Probe, E.Read, S.SendRefusal, "refuse"),
    Row(S.SendKV, E.Data, S.SendConfirm, "end_job"),
    Row(S.SendKV, E.refused, S.SendRefusal, "refuse"),
    Row(S.ReceiveLanded, E.Landed, S.SendConfirm, "end_job"),
    Row(S.SendConfirm, E.Confirm, S.Idle, "rest"),
    # A push
    Row(S.Probe, E.Write, S.ReceiveKV, guard="takes_job"),
    Row(S.Probe, E.Write, S.ReceiveRefused, "refuse", guard="bytes_follow"),
    Row(S.Probe, E.Write, S.SendRefusal, "refuse"),
    Row(S.ReceiveKV, E.refused, S.ReceiveRefused, "refuse", guard="bytes_follow"),
    Row(S.ReceiveKV, E.refused, S.SendRefusal, "refuse"),
    Row(S.ReceiveRefused, E.Confirm, S.SendRefusal),
    Row(S.ReceiveConfirm, E.Confirm, S.SendOutcome, "end_job", guard="intact"),
    Row(S.ReceiveConfirm, E.Confirm, S.SendRefusal, "refuse"),
    Row(S.SendOutcome, E.Landed, S.Idle, "rest"),
)

_BOTH = (
    Row(S.Init, E.greeted, S.Idle, "rest"),
    Row(S.SendKV, E.Offer, S.ReceiveLanded),
    Row(S.ReceiveKV, E.received, S.ReceiveConfirm),
    Row(S.ReceiveKV, E.copied, S.SendLanded),
    Row(S.SendLanded, E.Landed, S.ReceiveConfirm),
    Row(S.Idle, E.close, S.Destroy, "destroy"),
    Row(S.Error, E.stopped, S.Destroy, "destroy"),
)

AT_REST = frozenset({S.Accepted, S.Idle, S.Destroy})  # in any other state, a thread drives it


def _table(*rows: Row) -> Table:
    at_work = dict.fromkeys(r.source for r in rows if r.source not in {*AT_REST, S.Error})
    return Table((*rows, *(Row(state, E.failed, S.Error) for state in at_work)))


ASKER, SERVER = _table(*_BOTH, *_ASKER), _table(*_BOTH, *_SERVER)
