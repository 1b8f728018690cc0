"""The order in which waiting requests are served."""

from twostroke.engine.request_queue import OLDEST_FIRST_EVERY, RequestQueue


def served(queue, is_ready=None):
    order = []
    while (item := queue.first(is_ready)) is not None:
        queue.mark_admitted(item)
        order.append(item)
    return "".join(order)


def queue_of(**priorities):
    queue = RequestQueue()
    for item, priority in priorities.items():
        queue.add(item, priority)
    return queue


def test_equal_priorities_go_in_order_of_arrival():
    assert served(queue_of(a=0, b=0, c=0, d=0, e=0)) == "abcde"


def test_higher_priorities_go_first_except_once_a_round():
    assert served(queue_of(a=-1, b=0, c=2, d=1, e=2, f=1)) == "cedafb"


def test_high_priorities_cannot_starve_a_low_one():
    queue = queue_of(a=0)
    for turn in range(OLDEST_FIRST_EVERY):
        queue.add(turn, 9)
        queue.mark_admitted(queue.first())
    assert "a" not in queue


def test_retried_requests_go_first():
    queue = queue_of(a=9)
    queue.add("b", 0, is_retried=True)
    queue.put_back("c")
    assert served(queue) == "cba"


def test_a_request_that_is_not_ready_keeps_its_place():
    queue = queue_of(a=1, b=0, c=0, d=0)
    queue.remove("c"), queue.remove("x")
    assert served(queue, lambda item: item == "d") + served(queue) == "dab"
    assert not queue
