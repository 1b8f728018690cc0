"""The sending side of one hand-off, as a table. `prefill/exporter.py` carries its actions out."""

from enum import Enum, auto


class State(Enum):
    NEW = auto()
    AWAITING_RESERVE = auto()  # has the request, and holds no pages
    AWAITING_REQUEST = auto()
    COMPUTING = auto()
    FLUSHING = auto()  # has the first token; writes are under way
    CONFIRMING = auto()  # `Done` repeats until it is acknowledged
    DRAINING = auto()  # failed; the writes under way still own their pages
    ENDED = auto()  # a tombstone


class Event(Enum):
    REQUEST = auto()
    RESERVE = auto()
    CHUNK_COMPUTED = auto()  # or some of its layers
    PROMPT_COMPUTED = auto()
    NO_WRITES = auto()  # none is under way
    FAIL = auto()  # here: a cancel, a failed write, a deadline, a lost peer
    ABORT = auto()  # from the peer
    CLOSED = auto()
    TICK = auto()


class Action(Enum):
    START = auto()  # give the request to the scheduler
    WRITE = auto()  # the complete pages that have not left yet
    END_REQUEST = auto()
    SEND_ACCEPTED = auto()
    SEND_DONE = auto()
    SEND_ABORT = auto()
    SEND_CLOSED = auto()


S, E, A = State, Event, Action

TRANSITIONS: dict[tuple[State, Event], tuple[State, tuple[Action, ...]]] = {
    (S.NEW, E.REQUEST): (S.AWAITING_RESERVE, ()),
    (S.NEW, E.RESERVE): (S.AWAITING_REQUEST, ()),
    (S.NEW, E.FAIL): (S.ENDED, (A.END_REQUEST, A.SEND_CLOSED)),
    (S.NEW, E.ABORT): (S.ENDED, (A.SEND_CLOSED,)),
    (S.AWAITING_RESERVE, E.RESERVE): (S.COMPUTING, (A.START,)),
    (S.AWAITING_RESERVE, E.FAIL): (S.ENDED, (A.END_REQUEST, A.SEND_CLOSED)),
    (S.AWAITING_RESERVE, E.ABORT): (S.ENDED, (A.END_REQUEST, A.SEND_CLOSED)),
    (S.AWAITING_REQUEST, E.REQUEST): (S.COMPUTING, (A.START,)),
    (S.AWAITING_REQUEST, E.RESERVE): (S.AWAITING_REQUEST, (A.SEND_ACCEPTED,)),
    (S.AWAITING_REQUEST, E.FAIL): (S.ENDED, (A.END_REQUEST, A.SEND_CLOSED)),
    (S.AWAITING_REQUEST, E.ABORT): (S.ENDED, (A.SEND_CLOSED,)),
    (S.COMPUTING, E.RESERVE): (S.COMPUTING, (A.SEND_ACCEPTED,)),
    (S.COMPUTING, E.CHUNK_COMPUTED): (S.COMPUTING, (A.WRITE,)),
    (S.COMPUTING, E.PROMPT_COMPUTED): (S.FLUSHING, (A.WRITE,)),
    (S.COMPUTING, E.FAIL): (S.DRAINING, (A.END_REQUEST, A.SEND_ABORT)),
    (S.COMPUTING, E.ABORT): (S.DRAINING, (A.END_REQUEST,)),
    (S.FLUSHING, E.RESERVE): (S.FLUSHING, (A.SEND_ACCEPTED,)),
    (S.FLUSHING, E.NO_WRITES): (S.CONFIRMING, (A.SEND_DONE,)),
    (S.FLUSHING, E.FAIL): (S.DRAINING, (A.SEND_ABORT,)),
    (S.FLUSHING, E.ABORT): (S.DRAINING, ()),
    (S.CONFIRMING, E.TICK): (S.CONFIRMING, (A.SEND_DONE,)),
    (S.CONFIRMING, E.CLOSED): (S.ENDED, ()),
    (S.CONFIRMING, E.FAIL): (S.ENDED, (A.SEND_CLOSED,)),
    (S.CONFIRMING, E.ABORT): (S.ENDED, (A.SEND_CLOSED,)),
    (S.DRAINING, E.TICK): (S.DRAINING, (A.SEND_ABORT,)),
    (S.DRAINING, E.NO_WRITES): (S.ENDED, (A.SEND_CLOSED,)),
    (S.ENDED, E.REQUEST): (S.ENDED, (A.END_REQUEST,)),
    (S.ENDED, E.RESERVE): (S.ENDED, (A.SEND_CLOSED,)),
    (S.ENDED, E.ABORT): (S.ENDED, (A.SEND_CLOSED,)),
}


def step(state: State, event: Event) -> tuple[State, tuple[Action, ...]]:
    """An event that the table does not list is a repeat or came late, and changes nothing."""
    return TRANSITIONS.get((state, event), (state, ()))
