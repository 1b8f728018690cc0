import pytest

from support.servers.fake_servers import FakeServers


@pytest.fixture
def servers(tiny_tokenizer):
    with FakeServers(tiny_tokenizer) as servers:
        yield servers


@pytest.fixture(params=[False, True], ids=["router", "mini-lb"])
def mini_lb(request):
    return request.param
