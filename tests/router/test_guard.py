"""Tests API keys, the admin key and HTTPS."""

import pytest

from support.servers.certificates import write_certificate
from support.servers.processes import wait_until
from twostroke.common.api.errors import ApiError
from twostroke.common.auth.cluster_key import NO_KEY, ClusterKeys
from twostroke.common.auth.route_access import AccessPolicy, bearer
from twostroke.common.config.server import ServerSettings
from twostroke.common.errors import SetupError
from twostroke.common.net.tls import client_context, server_context

ROUTE, REQUEST = "/v1/completions", {"prompt": "Hi", "max_tokens": 2}
ROLES = ("prefill", "decode")
KEY = ClusterKeys.parse("the-cluster-key-1")
BOTH_KEYS = {"api_key": "user", "admin_api_key": "admin"}
ADMIN_ROUTES = [
    ("GET", "/flush_cache"),
    ("POST", "/flush_cache"),
    ("POST", "/abort_request"),
    ("DELETE", "/workers/7"),
    ("POST", "/pools"),
    ("POST", "/workers"),
    ("POST", "/register"),
]


def admitted(access, method, path):
    """Returns which credentials a route accepts: no key, a wrong key, the API key or the admin key."""

    def passes(headers):
        try:
            access.check(method, path, headers)
            if (method, path) in ADMIN_ROUTES[-2:]:
                access.check_join(path, headers, b"")
        except ApiError:
            return False
        return True

    return [key for key in (None, "wröng", "user", "admin") if passes(bearer(key))]


ANYBODY = [None, "wröng", "user", "admin"]


@pytest.mark.parametrize(
    ("settings", "users", "admins"),
    [
        ({}, ANYBODY, ANYBODY),
        ({"api_key": "user"}, ["user"], []),
        ({"api_key": "user", "allow_unauthenticated_admin": True}, ["user"], ["user"]),
        ({"admin_api_key": "admin"}, ANYBODY, ["admin"]),
        (BOTH_KEYS, ["user", "admin"], ["admin"]),
        ({"host": "0.0.0.0"}, ANYBODY, []),
        ({"host": "::", "allow_unauthenticated": True}, ANYBODY, []),
        ({"host": "0.0.0.0", "api_key": "user"}, ["user"], []),
        ({"host": "0.0.0.0", **BOTH_KEYS}, ["user", "admin"], ["admin"]),
        ({"host": "0.0.0.0", "api_key": "user", "allow_unauthenticated_admin": True}, ["user"], ["user"]),
    ],
)
def test_each_route_accepts_only_the_right_keys(settings, users, admins):
    access = AccessPolicy(ServerSettings(**settings), NO_KEY)
    for path in ("/health", "/health_generate", "/readiness", "/ready", "/liveness", "/metrics"):
        assert admitted(access, "GET", path) == ANYBODY
    for path in (ROUTE, "/server_info", "/workers", "/health/../generate", "/metrics_of_others"):
        assert admitted(access, "GET", path) == users
    for route in ADMIN_ROUTES:
        assert admitted(access, *route) == admins, route
        for ending in "\n\r\0\x85\u2028":
            assert admitted(access, route[0], route[1] + ending) == []


def test_a_cluster_with_keys_and_https_serves_those_who_have_the_key(servers, mini_lb, tmp_path, caplog):
    tls = write_certificate(tmp_path)
    prefill, decode = ([servers.worker(role, settings=BOTH_KEYS | tls)] for role in ROLES)
    router = servers.router(prefill, decode, mini_lb=mini_lb, ssl_ca_certs=tls["ssl_certfile"], **BOTH_KEYS)
    router.wait_ready()
    assert [router.call("POST", ROUTE, REQUEST, key)[0] for key in (None, "use", "user")] == [401, 401, 200]
    assert [router.call("POST", "/flush_cache", key=key)[0] for key in (None, "user", "admin")] == [
        401,
        403,
        200,
    ]
    for method, path in ADMIN_ROUTES:
        assert router.call(method, path, {}, "user")[0] == 403
        assert router.call(method, f"{path}%0A", {}, "user")[0] == 400
    assert [router.call("GET", path)[0] for path in ("/health", "/health_generate", "/metrics")] == [200] * 3

    servers.router(prefill, decode, mini_lb=mini_lb, **BOTH_KEYS)
    wait_until(lambda: "its certificate is not trusted" in caplog.text)


def test_a_workers_api_key_yields_to_the_cluster_key_or_to_its_own(servers, caplog):
    keyed = servers.worker("decode", cluster_keys=KEY, settings={"api_key": "user"})
    servers.router([servers.worker("prefill", cluster_keys=KEY)], [keyed], cluster_keys=KEY).wait_ready()
    assert keyed.call("GET", "/server_info")[0] == keyed.call("POST", ROUTE, REQUEST)[0] == 401

    worker = servers.worker("decode", settings={"api_key": "its-own"})
    router = servers.router([servers.worker("prefill")], [worker])
    wait_until(lambda: "status 401" in caplog.text)
    assert (
        router.call("POST", "/workers", {"url": worker.url, "worker_type": "decode", "api_key": "its-own"})[0]
        == 202
    )
    assert "its-own" not in str(router.wait_ready().call("GET", "/workers")) + caplog.text


def test_a_router_beyond_loopback_refuses_changes_to_its_workers_without_a_key(servers, mini_lb):
    router = servers.router([], [], listed_host="0.0.0.0", allow_unauthenticated=True, mini_lb=mini_lb)
    for method, path in ADMIN_ROUTES:
        status, body = router.call(method, path, {})
        assert status == 403 and "--admin-api-key" in body["error"]["message"]


def test_invalid_certificate_files_are_named_in_the_error(tmp_path):
    tls, missing = write_certificate(tmp_path), str(tmp_path / "missing")
    for settings in (
        {"ssl_certfile": missing},
        {"ssl_certfile": tls["ssl_certfile"]},
        tls | {"ssl_keyfile": __file__},
    ):
        with pytest.raises(SetupError, match=f"--ssl-certfile {settings['ssl_certfile']}"):
            server_context(ServerSettings(**settings))
    with pytest.raises(SetupError, match=f"--ssl-ca-certs {missing}"):
        client_context(missing)
