"""Role and cordon orders to a worker take effect in the order in which they were given."""

from types import SimpleNamespace

from twostroke.common.protocol.engine import Assign
from twostroke.deploy.worker.role_switch import RoleSwitch


def test_a_slow_switch_does_not_undo_the_order_after_it():
    slow, answers = [], []

    def add_connector(role, done):
        return done(None) if role == "prefill" else slow.append(done)

    switch = RoleSwitch(SimpleNamespace(add_connector=add_connector, ports=dict), "prefill")
    switch.assign(Assign(1, "decode", is_cordoned=True), answers.append)
    switch.assign(Assign(2, "prefill", is_cordoned=False), answers.append)
    slow.pop()(None)
    assert (switch.duty.role, switch.duty.is_cordoned, answers) == ("prefill", False, [None, None])
