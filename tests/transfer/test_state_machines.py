"""Every state against every event, and every way in which the two machines can meet."""

import itertools
from typing import NamedTuple

import pytest

from twostroke.transfer import receiver_states, sender_states

R, S = receiver_states.State, sender_states.State
WRITABLE = {R.RESERVING, R.RECEIVING, R.QUARANTINED}
HOLDING = WRITABLE | {R.CHECKING}


@pytest.mark.parametrize(("state", "event"), list(itertools.product(R, receiver_states.Event)))
def test_reserved_pages_leave_once_and_only_after_a_fence(state, event):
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


class World(NamedTuple):
    """A message that was ever sent may arrive at any time, any number of times, or never."""

    sending: S = S.NEW
    receiving: R = R.QUEUED
    to_sender: frozenset = frozenset()
    to_receiver: frozenset = frozenset()
    writing: bool = False
    all_landed: bool = False
    delivered: bool = False


def messages(actions):
    return {action.name.removeprefix("SEND_") for action in actions if action.name.startswith("SEND_")}


def successors(world):
    def send_side(name, **changes):
        state, actions = sender_states.step(world.sending, sender_states.Event[name])
        writing = changes.pop("writing", world.writing) or sender_states.Action.WRITE in actions
        return world._replace(
            sending=state, writing=writing, to_receiver=world.to_receiver | messages(actions), **changes
        )

    for name in {"REQUEST", "CHUNK_COMPUTED", "PROMPT_COMPUTED", "FAIL", "TICK"} | world.to_sender:
        yield send_side(name)
    yield send_side("NO_WRITES", writing=False, all_landed=world.all_landed or world.sending is S.FLUSHING)
    for name in {"ADMITTED", "CHECKED", "FAIL", "TICK"} | world.to_receiver:
        state, actions = receiver_states.step(world.receiving, receiver_states.Event[name])
        delivered = world.delivered or receiver_states.Action.DELIVER in actions
        yield world._replace(
            receiving=state, to_sender=world.to_sender | messages(actions), delivered=delivered
        )


def test_in_no_order_of_events_is_a_page_reused_under_a_write_or_delivered_unwritten():
    """On a transport that cannot revoke. Every world can also still reach its end."""
    graph, unvisited = {}, [World()]
    while unvisited:
        world = unvisited.pop()
        if world not in graph:
            graph[world] = set(successors(world))
            unvisited += graph[world]
    assert {world.sending for world in graph} == set(S)
    assert {world.receiving for world in graph} == set(R)
    for world in graph:
        assert not world.writing or world.receiving in WRITABLE, world
        assert not world.delivered or world.all_landed, world

    can_end = {world for world in graph if (world.sending, world.receiving) == (S.ENDED, R.ENDED)}
    while more := {world for world, after in graph.items() if after & can_end} - can_end:
        can_end |= more
    assert can_end == set(graph)
