"""The decode worker's state machine for one hand-off, as a table. `decode/importer.py` runs its actions.

The successful path is QUEUED, RESERVING, RECEIVING, CHECKING, ENDED. Reserved pages are freed or delivered
only after a fence, which is DONE, CLOSED or FENCED. A time-out is not a fence, and neither is an error.
"""

from enum import Enum, auto


class State(Enum):
    QUEUED = auto()  # waits for admission, and holds no pages
    RESERVING = auto()  # `Reserve` repeats until it is acknowledged
    RECEIVING = auto()  # waits for `Done`
    CHECKING = auto()  # every write has landed; checksums may be running
    QUARANTINED = auto()  # failed, but a write may still land
    CLOSING = auto()  # failed and holds no pages; `Abort` repeats until it is acknowledged
    ENDED = auto()


class Event(Enum):
    ADMITTED = auto()  # the request has its pages
    ACCEPTED = auto()
    DONE = auto()
    CHECKED = auto()  # the checksums agree, or nobody asked for any
    FAIL = auto()  # on this worker: a cancellation, a time-out or a lost peer
    ABORT = auto()  # from the peer
    CLOSED = auto()
    FENCED = auto()  # the transport revoked the ticket, or the peer exited a grace period ago
    TICK = auto()


class Action(Enum):
    CHECK = auto()  # verify the checksums
    DELIVER = auto()  # give the request and its pages to the scheduler
    END_REQUEST = auto()  # abort the request, and tell its client
    REVOKE = auto()  # withdraw the ticket from the transport
    FREE = auto()  # release the reserved pages
    SEND_RESERVE = auto()
    SEND_ABORT = auto()
    SEND_CLOSED = auto()


S, E, A = State, Event, Action

_CHECK = (S.CHECKING, (A.REVOKE, A.CHECK, A.SEND_CLOSED))
_QUARANTINE = (S.QUARANTINED, (A.END_REQUEST, A.SEND_ABORT, A.REVOKE))
_GIVE_UP = (S.ENDED, (A.END_REQUEST, A.REVOKE, A.FREE))

TRANSITIONS: dict[tuple[State, Event], tuple[State, tuple[Action, ...]]] = {
    (S.QUEUED, E.ADMITTED): (S.RESERVING, (A.SEND_RESERVE,)),
    (S.QUEUED, E.FAIL): (S.CLOSING, (A.END_REQUEST, A.SEND_ABORT)),
    (S.QUEUED, E.CLOSED): (S.ENDED, (A.END_REQUEST,)),
    (S.RESERVING, E.TICK): (S.RESERVING, (A.SEND_RESERVE,)),
    (S.RESERVING, E.ACCEPTED): (S.RECEIVING, ()),
    (S.RESERVING, E.DONE): _CHECK,
    (S.RESERVING, E.FAIL): _QUARANTINE,
    (S.RESERVING, E.ABORT): _QUARANTINE,
    (S.RESERVING, E.CLOSED): _GIVE_UP,
    (S.RECEIVING, E.DONE): _CHECK,
    (S.RECEIVING, E.FAIL): _QUARANTINE,
    (S.RECEIVING, E.ABORT): _QUARANTINE,
    (S.RECEIVING, E.CLOSED): _GIVE_UP,
    (S.CHECKING, E.DONE): (S.CHECKING, (A.SEND_CLOSED,)),
    (S.CHECKING, E.CHECKED): (S.ENDED, (A.DELIVER,)),
    (S.CHECKING, E.FAIL): (S.ENDED, (A.END_REQUEST, A.FREE)),
    (S.QUARANTINED, E.TICK): (S.QUARANTINED, (A.SEND_ABORT,)),
    (S.QUARANTINED, E.DONE): (S.ENDED, (A.FREE, A.SEND_CLOSED)),
    (S.QUARANTINED, E.CLOSED): (S.ENDED, (A.FREE,)),
    (S.QUARANTINED, E.FENCED): (S.CLOSING, (A.FREE,)),
    (S.CLOSING, E.TICK): (S.CLOSING, (A.SEND_ABORT,)),
    (S.CLOSING, E.DONE): (S.ENDED, (A.SEND_CLOSED,)),
    (S.CLOSING, E.FAIL): (S.ENDED, ()),
    (S.CLOSING, E.CLOSED): (S.ENDED, ()),
    (S.ENDED, E.DONE): (S.ENDED, (A.SEND_CLOSED,)),
}


def step(state: State, event: Event) -> tuple[State, tuple[Action, ...]]:
    """Returns the next state and the actions. An unlisted event is late or repeated, and does nothing."""
    return TRANSITIONS.get((state, event), (state, ()))
