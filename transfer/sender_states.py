"""The prefill worker's state machine for one hand-off, as a table. `prefill/exporter.py` runs its actions.

The successful path is NEW, one of the two AWAITING states, COMPUTING, FLUSHING, CONFIRMING, ENDED. `Done` and
`Closed` are fences for the decode worker, so they are sent only when no write is in flight.
"""

from enum import Enum, auto


class State(Enum):
    NEW = auto()
    AWAITING_RESERVE = auto()  # has the request, and holds no pages
    AWAITING_REQUEST = auto()  # has the `Reserve`
    COMPUTING = auto()  # prefills, and writes pages as they complete
    FLUSHING = auto()  # has the first token, and waits for the writes in flight
    CONFIRMING = auto()  # `Done` repeats until it is acknowledged
    DRAINING = auto()  # failed, but the writes in flight still own their pages
    ENDED = auto()  # only a tombstone remains


class Event(Enum):
    REQUEST = auto()
    RESERVE = auto()
    CHUNK_COMPUTED = auto()  # a prefill chunk, or its first layers
    PROMPT_COMPUTED = auto()
    NO_WRITES = auto()  # no write is in flight
    FAIL = auto()  # on this worker: a cancellation, a failed write, a time-out or a lost peer
    ABORT = auto()  # from the peer
    CLOSED = auto()
    TICK = auto()


class Action(Enum):
    START = auto()  # give the request to the scheduler
    WRITE = auto()  # send the complete pages that have not been sent
    END_REQUEST = auto()  # abort the request, and tell its client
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
    """Returns the next state and the actions. An unlisted event is late or repeated, and does nothing."""
    return TRANSITIONS.get((state, event), (state, ()))
