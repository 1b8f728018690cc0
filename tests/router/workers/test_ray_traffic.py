"""Tests the traffic counts that the router reports to the Ray autoscaler."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from twostroke.common.api.errors import ApiError
from twostroke.common.protocol.engine import Failure, TokenEvent
from twostroke.common.protocol.scaling import Traffic
from twostroke.router.workers.ray import TrafficMeter


def test_a_refused_request_counts_as_demand_and_every_sample_as_output_of_one_request():
    events = [TokenEvent("a", 0, at, 7, cached_tokens=16, sample=n) for at in range(3) for n in range(2)]
    failure = TokenEvent("b", 0, 0, None, failure=Failure(429, "full"))
    replies, heard = iter([events, [failure], None]), []

    def submit(request, listener, model):
        if (reply := next(replies)) is None:
            raise ApiError(503, "no worker")
        for event in reply:
            listener(event)

    metered, request = (
        TrafficMeter(Mock(submit=submit)),
        SimpleNamespace(prompt=[1] * 20),
    )
    metered.submit(request, heard.append)
    metered.submit(request, heard.append)
    with pytest.raises(ApiError):
        metered.submit(request, heard.append)
    assert heard == [*events, failure]
    assert metered.pop_traffic() == Traffic(
        3, 60, begun=1, cached_tokens=16, output_tokens=6, longest_output=6
    )
    assert metered.pop_traffic() == Traffic()
