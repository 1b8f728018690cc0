"""Tests every state against every event, and every interleaving of the two state machines."""

import itertools
from typing import NamedTuple

import pytest

from twostroke.transfer import receiver_states, sender_states

R, S = receiver_states.State, sender_states.State
WRITABLE = {R.RESERVING, R.RECEIVING, R.QUARANTINED}
HOLDING = WRITABLE | {R.CHECKING}


@pytest.mark.parametrize(("state", "event"), list(itertools.product(R, receiver_states.Event)))
def test_reserved_pages_are_freed_or_delivered_once_and_only_after_a_fence(state, event):
    after, actions = receiver_states.step(state, event)
    leaving = [action for action in actions if action.name in ("FREE", "DELIVER")]
    assert len(leaving) == (state in HOLDING and after not in HOLDING)
    assert state not in WRITABLE or after in WRITABLE or event.name in ("DONE", "CLOSED", "FENCED")
    assert after is not R.CHECKING or state is R.CHECKING or event is receiver_states.Event.DONE
    assert receiver_states.Action.DELIVER not in actions or (state, event) == (
        R.CHECKING,
        receiver_states.Event.CHECKED,
    )
    assert state is not R.ENDED or after is R.ENDED


@pytest.mark.parametrize(("state", "event"), list(itertools.product(S, sender_states.Event)))
def test_the_sender_writes_only_while_computing_and_closes_only_when_no_write_is_left(state, event):
    after, actions = sender_states.step(state, event)
    assert sender_states.Action.WRITE not in actions or state is S.COMPUTING
    assert (sender_states.Action.START in actions) == (after is S.COMPUTING is not state)
    if state in (S.COMPUTING, S.FLUSHING, S.DRAINING) and event is not sender_states.Event.NO_WRITES:
        assert not {sender_states.Action.SEND_DONE, sender_states.Action.SEND_CLOSED} & set(actions)
        assert after in (S.COMPUTING, S.FLUSHING, S.DRAINING)
    assert state is not S.ENDED or after is S.ENDED


class JointState(NamedTuple):
    """The state of both machines. A sent message may arrive at any time, any number of times, or never."""

    sending: S = S.NEW
    receiving: R = R.QUEUED
    to_sender: frozenset = frozenset()
    to_receiver: frozenset = frozenset()
    writing: bool = False
    all_landed: bool = False
    delivered: bool = False


def messages(actions):
    return {action.name.removeprefix("SEND_") for action in actions if action.name.startswith("SEND_")}


def successors(joint):
    def sender_step(name, **changes):
        state, actions = sender_states.step(joint.sending, sender_states.Event[name])
        writing = changes.pop("writing", joint.writing) or sender_states.Action.WRITE in actions
        return joint._replace(
            sending=state, writing=writing, to_receiver=joint.to_receiver | messages(actions), **changes
        )

    for name in {"REQUEST", "CHUNK_COMPUTED", "PROMPT_COMPUTED", "FAIL", "TICK"} | joint.to_sender:
        yield sender_step(name)
    yield sender_step("NO_WRITES", writing=False, all_landed=joint.all_landed or joint.sending is S.FLUSHING)
    for name in {"ADMITTED", "CHECKED", "FAIL", "TICK"} | joint.to_receiver:
        state, actions = receiver_states.step(joint.receiving, receiver_states.Event[name])
        delivered = joint.delivered or receiver_states.Action.DELIVER in actions
        yield joint._replace(
            receiving=state, to_sender=joint.to_sender | messages(actions), delivered=delivered
        )


def test_no_order_of_events_reuses_a_page_with_a_write_in_flight_or_delivers_it_unwritten():
    """Assumes a transport that cannot revoke. It also checks that every joint state can reach the end."""
    graph, unvisited = {}, [JointState()]
    while unvisited:
        joint = unvisited.pop()
        if joint not in graph:
            graph[joint] = set(successors(joint))
            unvisited += graph[joint]
    assert {joint.sending for joint in graph} == set(S)
    assert {joint.receiving for joint in graph} == set(R)
    for joint in graph:
        assert not joint.writing or joint.receiving in WRITABLE, joint
        assert not joint.delivered or joint.all_landed, joint

    can_end = {joint for joint in graph if (joint.sending, joint.receiving) == (S.ENDED, R.ENDED)}
    while more := {joint for joint, after in graph.items() if after & can_end} - can_end:
        can_end |= more
    assert can_end == set(graph)
