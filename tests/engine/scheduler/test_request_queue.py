"""The order in which waiting requests are served."""

from twostroke.engine.request_queue import TURNS_IN_A_ROUND, RequestQueue


def served(line, is_ready=None):
    order = []
    while (item := line.first(is_ready)) is not None:
        line.serve(item)
        order.append(item)
    return "".join(order)


def line_of(**priorities):
    line = RequestQueue()
    for item, priority in priorities.items():
        line.add(item, priority)
    return line


def test_equals_go_in_order_of_arrival():
    assert served(line_of(a=0, b=0, c=0, d=0, e=0)) == "abcde"


def test_higher_priorities_go_first_except_once_a_round():
    assert served(line_of(a=-1, b=0, c=2, d=1, e=2, f=1)) == "cedafb"


def test_no_stream_of_urgent_requests_starves_another():
    line = line_of(a=0)
    for turn in range(TURNS_IN_A_ROUND):
        line.add(turn, 9)
        line.serve(line.first())
    assert "a" not in line


def test_those_that_had_their_turn_go_before_all():
    line = line_of(a=9)
    line.add("b", 0, is_retried=True)
    line.put_back("c")
    assert served(line) == "cba"


def test_one_that_is_not_ready_keeps_its_place():
    line = line_of(a=1, b=0, c=0, d=0)
    line.remove("c"), line.remove("x")
    assert served(line, lambda item: item == "d") + served(line) == "dab"
    assert not line
