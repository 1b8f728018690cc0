"""Admin routes on loopback: with only an API key, and with no key when a browser calls."""

import asyncio
import stat

import pytest

from support.servers.fake_servers import PendingRequest
from support.servers.processes import wait_until
from twostroke.common.auth.cluster_key import NO_KEY
from twostroke.common.auth.cross_site import is_cross_site
from twostroke.common.auth.local_token import local_token_headers
from twostroke.common.auth.route_access import bearer
from twostroke.common.config.engine import EngineSettings
from twostroke.common.config.server import WorkerSettings
from twostroke.common.errors import SetupError
from twostroke.common.net.address import PortRange
from twostroke.common.protocol.registration import stay_registered
from twostroke.common.protocol.scaling import Pool, Pools
from twostroke.deploy.ray import scale
from twostroke.deploy.ray.settings import ScaleSettings

WORKER_ROUTES = [("GET", "/flush_cache"), ("POST", "/flush_cache"), ("POST", "/abort_request")]
ROUTER_ROUTES = [
    *WORKER_ROUTES,
    ("DELETE", "/workers/7"),
    *(("POST", f"/workers/7/{action}") for action in ("role", "cordon", "uncordon")),
    *(("POST", path) for path in ("/pools", "/workers", "/register")),
]
BROWSER = "Mozilla/5.0 (X11; Linux x86_64) Chrome/140.0"


@pytest.fixture(autouse=True)
def own_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def statuses(server, routes, headers):
    found = set()
    for method, path in routes:
        with PendingRequest(server.address, path, {"abort_all": True}, headers, method) as request:
            found.add(request.response.status)
    return found


def test_the_api_key_opens_no_admin_route_but_a_local_worker_registers(servers, mini_lb, tmp_path):
    prefill, decode = (servers.worker(role, settings={"api_key": "user"}) for role in ("prefill", "decode"))
    router = servers.router([prefill], [], mini_lb=mini_lb, api_key="user")
    settings = WorkerSettings(
        engine=EngineSettings(model_path="tiny"),
        disaggregation_mode="decode",
        port=PortRange(decode.address.port, decode.address.port),
        pdlb_url=router.url,
        api_key="user",
    )

    async def register():
        task = asyncio.create_task(stay_registered(settings, decode.engine.info, NO_KEY))
        await asyncio.to_thread(router.wait_ready)
        task.cancel()

    asyncio.run(register())
    assert router.call("POST", "/v1/completions", {"prompt": "Hi", "max_tokens": 2}, "user")[0] == 200
    assert stat.S_IMODE((tmp_path / "twostroke" / "local-token").stat().st_mode) == 0o600
    for headers in (bearer("user"), bearer("user") | {"Twostroke-Local-Token": "0" * 64}):
        assert statuses(router, ROUTER_ROUTES, headers) == statuses(decode, WORKER_ROUTES, headers) == {403}
    assert "--admin-api-key" in router.call("GET", "/flush_cache", key="user")[1]["message"]


def test_scale_resizes_a_local_router_that_has_only_an_api_key(servers, monkeypatch):
    router = servers.router([], [], api_key="user")
    wait_until(lambda: router.call("GET", "/health")[0] == 200)
    call, pool = scale._call, Pool(size=0, min=0, max=2, workers=[])

    async def as_if_on_ray(http, origin, sizes=None):
        return await call(http, origin, sizes) if sizes else Pools(prefill=pool, decode=pool)

    monkeypatch.setattr(scale, "_call", as_if_on_ray)
    with pytest.raises(SetupError, match="not on Ray"):  # the route's own answer, so the guard let it in
        asyncio.run(scale.run_scale(ScaleSettings(url=router.url, decode=2, api_key="user")))


def test_the_local_token_is_sent_only_to_loopback():
    assert local_token_headers("localhost") == local_token_headers("::1") != {}
    assert local_token_headers("192.0.2.1") == {}


def test_another_sites_page_cannot_call_admin_routes_of_a_server_without_keys(servers, mini_lb):
    prefill, decode = servers.worker("prefill"), servers.worker("decode")
    router = servers.router([prefill], [decode], mini_lb=mini_lb).wait_ready()
    foreign = {"Origin": "https://other.example", "Content-Type": "text/plain"}
    assert statuses(router, ROUTER_ROUTES, foreign) == statuses(decode, WORKER_ROUTES, foreign) == {403}
    for headers in ({}, {"Origin": router.url}, {"Host": "llm.example"}):
        assert statuses(router, WORKER_ROUTES, headers) == {200}
    assert statuses(router, [("GET", "/status"), ("GET", "/status.json")], foreign) == {200}


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "null"},
        {"Origin": "http://["},
        {"Origin": "http://127.0.0.1:3000"},
        {"Origin": "http://127.0.0.1:8000.other.example"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Origin": "http://127.0.0.1:3000"},
        {"Referer": "http://other.example/page"},
        {"Host": "0.0.0.0:8000", "User-Agent": BROWSER},
        {"Host": "rebound.example:8000", "Origin": "http://rebound.example:8000"},
        {"Host": "rebound.example:8000", "Referer": "http://rebound.example:8000/", "X-Forwarded-For": "::1"},
        {"Host": "rebound.example:8000", "Sec-Fetch-Site": "same-origin"},
        {"Host": "rebound.example:8000", "User-Agent": BROWSER},
    ],
    ids=str,
)
def test_what_another_sites_page_can_send_is_recognised(headers):
    assert is_cross_site({"Host": "127.0.0.1:8000"} | headers, "127.0.0.1")


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "llm.example", "User-Agent": "curl/8.5.0", "X-Forwarded-For": "192.0.2.1"},
        {"User-Agent": "node", "Sec-Fetch-Mode": "cors"},
        {"User-Agent": "Mozilla/5.0 (Windows NT 10.0) PowerShell/7.4.0"},
        {"User-Agent": BROWSER, "Sec-Fetch-Site": "none"},
        {"Host": "localhost:9000", "Origin": "http://localhost:9000", "Sec-Fetch-Site": "same-origin"},
        {"Host": "[::1]:8000", "Origin": "http://[::1]:8000"},
        {"Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"},
        {"Origin": "https://llm.example", "X-Forwarded-Host": "llm.example"},
        {"Host": "llm.example", "Origin": "https://llm.example"},
    ],
    ids=str,
)
def test_programs_and_the_servers_own_pages_pass_also_through_a_proxy(headers):
    assert not is_cross_site({"Host": "127.0.0.1:8000"} | headers, "127.0.0.1")
