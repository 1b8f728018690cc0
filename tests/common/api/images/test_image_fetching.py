"""Images are fetched within limits, and only from allowed addresses and folders.

Every URL here names a server of the test's own, on loopback. Other addresses are only classified.
"""

import contextlib
import os
import socket
import threading

import pytest
import trustme
from yarl import URL

from support.models.image_inputs import chat_with, plain_image
from support.servers.image_server import ImageServer
from support.servers.processes import wait_until
from support.servers.replies import assert_error
from twostroke.common.api.images import fetching
from twostroke.common.api.images.addresses import AddressPolicy
from twostroke.common.config.images import ImageSettings
from twostroke.common.config.server import ServerSettings
from twostroke.common.errors import SetupError

CHAT, PART, CAT = "/v1/chat/completions", "messages[0].content[0]", plain_image()
NOT_ALLOWED = "cannot be reached, or is not allowed"


@pytest.fixture(scope="module")
def allowed():
    with contextlib.closing(ImageServer("127.0.0.1", cat=CAT)) as server:
        yield server


@pytest.fixture(scope="module")
def refused():
    with contextlib.closing(ImageServer("127.0.0.2", cat=CAT)) as server:
        yield server
    assert not server.paths


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for name in ("allowed", "allowed-not"):
        (root / name).mkdir()
        (root / name / "a cat.png").write_bytes(CAT)
    (root / "allowed" / "link.png").symlink_to(root / "allowed-not" / "a cat.png")
    os.mkfifo(root / "allowed" / "fifo.png")
    return root / "allowed"


@pytest.fixture(scope="module")
def front(start_image_front, folder):
    settings = {"allowed_media_networks": ("127.0.0.1",), "allowed_local_media_path": (str(folder),)}
    with start_image_front(media_url_timeout=60, **settings) as front:
        yield front


def files_for(front, *urls):
    return [image.data for image in front.submitted(chat_with(*([url] for url in urls))).images]


def assert_refused(front, url, cause):
    reply = front.router.post(CHAT, chat_with([url]))
    assert_error(reply, 400, cause, PART)
    return reply[1]["message"]


def answer_test_names(monkeypatch, look_up):
    """Makes `look_up` give the IP address and the port for each name that ends in ".test"."""

    def getaddrinfo(host, *arguments, real=socket.getaddrinfo, **options):
        if not str(host).endswith(".test"):
            return real(host, *arguments, **options)
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", look_up(host))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


def test_a_url_is_fetched_once_as_it_was_written(front, allowed):
    allowed.paths.clear()
    path = "/cat?signature=a%2Fb%7E%3d"
    assert files_for(front, allowed.url + path, allowed.url + path) == [CAT, CAT]
    assert allowed.paths == [path]


def test_escapes_are_kept_beside_characters_that_need_escaping(front, allowed):
    allowed.paths.clear()
    allowed.files["café cat"] = CAT
    assert files_for(front, f"{allowed.url}/café cat?signature=a%2Fb&name=é\x01") == [CAT]
    assert allowed.paths == ["/caf%C3%A9%20cat?signature=a%2Fb&name=%C3%A9%01"]


def test_redirects_are_followed_up_to_a_limit(front, allowed):
    url = "cat"
    for _ in range(fetching.MAX_REDIRECTS):
        url = allowed.redirect_to(url)
    assert files_for(front, url) == [CAT]
    assert_refused(front, allowed.redirect_to(url), "redirects more than 5 times")


def test_by_default_loopback_and_local_paths_are_refused(image_front, refused, folder):
    port = refused.address.port
    for host in ("127.0.0.2", "[::ffff:127.0.0.2]", "user@127.0.0.2"):
        assert "127" not in assert_refused(image_front, f"http://{host}:{port}/cat", NOT_ALLOWED)
    for host in ("2130706434", "0x7f000002", "127.2"):
        assert image_front.router.post(CHAT, chat_with([f"http://{host}:{port}/cat"]))[0] == 400
    for path in (str(folder / "a cat.png"), (folder / "a cat.png").as_uri()):
        assert_refused(image_front, path, "local paths are refused")


def test_a_redirect_cannot_lead_to_a_refused_address_or_a_file(front, allowed, refused, folder):
    assert_refused(front, allowed.redirect_to(f"{refused.url}/cat"), NOT_ALLOWED)
    assert_refused(front, allowed.redirect_to((folder / "a cat.png").as_uri()), "other than an http(s) URL")


def test_the_address_that_a_name_resolves_to_is_checked_at_each_connection(
    front, allowed, refused, monkeypatch
):
    answers = ["127.0.0.1", "127.0.0.2", None]

    def look_up(_):
        if (ip := answers.pop(0)) is None:
            raise OSError("no such name")
        return ip, (allowed if ip == "127.0.0.1" else refused).address.port

    answer_test_names(monkeypatch, look_up)
    assert files_for(front, url := "http://rebinding.test/cat") == [CAT]
    assert assert_refused(front, url, NOT_ALLOWED) == assert_refused(front, url, NOT_ALLOWED)
    assert not answers


def test_names_whose_dns_stalls_hold_up_no_other_image(front, allowed, monkeypatch):
    stalled, may_answer = [], threading.Event()

    def look_up(host):
        if host != "quick.test":
            stalled.append(host)
            may_answer.wait()
        return "127.0.0.1", allowed.address.port

    answer_test_names(monkeypatch, look_up)
    urls = [[f"http://slow{index}.test/cat"] for index in range(fetching.MAX_PARALLEL_FETCHES)]
    with front.router.begin(CHAT, chat_with(*urls)) as request:
        try:
            wait_until(lambda: len(stalled) == len(urls), what="the lookups")
            assert files_for(front, "http://quick.test/cat") == [CAT]
        finally:
            may_answer.set()
        assert request.result()[0] == 200


def test_a_proxy_in_the_environment_is_not_used(front, allowed, monkeypatch):
    with contextlib.closing(ImageServer()) as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        with front.router.begin(CHAT, chat_with([f"{allowed.url}/cat"])) as request:
            assert request.result()[0] == 200 and not proxy.paths


def test_a_bad_answer_is_a_400(front, allowed, monkeypatch):
    monkeypatch.setattr(fetching, "MAX_IMAGE_BYTES", 2**18)
    allowed.files |= {"large": bytes(2**18 + 1), "page": b"<html>A secret"}
    assert_refused(front, f"{allowed.url}/missing", "status 404")
    assert_refused(front, f"{allowed.url}/large", "limit of 262144 bytes")
    assert_refused(front, f"{allowed.url}/endless", "limit of 262144 bytes")
    assert "secret" not in assert_refused(front, f"{allowed.url}/page", "a web page")
    for url in ("http://", "http://127.0.0.1:99999/", "http://[/"):
        assert_refused(front, url, "malformed")


def test_a_stalled_fetch_holds_up_no_other_large_request_and_ends_at_the_first_failure(front, allowed):
    stall, padding = f"{allowed.url}/stall", {"user": "x " * 2**17}
    allowed.paths.clear()
    with front.router.begin(CHAT, chat_with([stall]) | padding):
        wait_until(lambda: allowed.paths, what="the fetch")
        refused = front.router.post(CHAT, chat_with([f"{allowed.url}/missing"], [stall]) | padding)
        assert_error(refused, 400, "status 404", PART)


def test_a_stalled_fetch_times_out_and_hosts_can_be_listed(start_image_front, allowed, refused):
    settings = {"allowed_media_networks": ("127.0.0.0/8",), "allowed_media_domains": ("127.0.0.1",)}
    with start_image_front(media_url_timeout=0.5, **settings) as front:
        assert_refused(front, f"{allowed.url}/stall", "within 0.5 s")
        assert_refused(front, f"{refused.url}/cat", "--allowed-media-domains")


def test_https_is_verified(start_image_front, front, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(trusted := str(tmp_path / "ca.pem"))
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        own := str(tmp_path / "own.pem")
    )
    with contextlib.closing(ImageServer(settings=ServerSettings(ssl_certfile=own), cat=CAT)) as server:
        assert_refused(front, f"{server.url}/cat", "certificate that is not trusted")
        trusting = {"router_settings": {"ssl_ca_certs": trusted}, "allowed_media_networks": ("127.0.0.1",)}
        with start_image_front(**trusting) as other:
            assert files_for(other, f"{server.url}/cat") == [CAT]


def test_local_files_are_read_only_inside_the_allowed_folder(front, folder):
    assert files_for(front, str(folder / "a cat.png"), (folder / "a cat.png").as_uri()) == [CAT, CAT]
    outside = (
        "../allowed-not/a cat.png",
        "../missing.png",
        "link.png",
        "fifo.png",
        "missing.png",
        ".",
        "a\0.png",
    )
    assert len({assert_refused(front, f"{folder}/{name}", "not a readable file") for name in outside}) == 1


PUBLIC = ("93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34", "64:ff9b::5db8:d822")
NOT_PUBLIC = (
    *("127.0.0.1", "0.0.0.0", "0.1.2.3", "10.1.2.3", "172.16.0.1", "192.168.0.1", "100.100.100.200"),
    *("169.254.169.254", "168.63.129.16", "192.0.0.192", "198.18.0.1", "224.0.0.1", "255.255.255.255"),
    *("::", "::1", "fe80::1", "fe80::1%eth0", "fd00:ec2::254", "fec0::1", "ff02::1", "::127.0.0.1"),
    *("::ffff:127.0.0.1", "::ffff:169.254.169.254", "64:ff9b::a00:1", "64:ff9b:1::1", "2002:7f00:1::"),
    *("2001::1", "localhost", "2130706433", "0177.0.0.1", ""),
)


def test_only_public_addresses_are_allowed_by_default():
    assert list(filter(AddressPolicy((), ()).allows_address, PUBLIC + NOT_PUBLIC)) == list(PUBLIC)


def test_a_listed_network_is_allowed_but_a_wide_one_leaves_out_link_local_addresses():
    addresses = ("10.1.2.3", "::ffff:10.1.2.3", "192.168.0.1", "169.254.0.9", PUBLIC[0])
    for network, expected in (("10.0.0.0/8", "11001"), ("0.0.0.0/0", "11101"), ("169.254.0.9", "00011")):
        allows = AddressPolicy((), [network]).allows_address
        assert "".join(str(int(allows(address))) for address in addresses) == expected


def test_a_listed_host_matches_only_itself():
    allows = AddressPolicy(["Images.Example"], ()).allows_host
    assert allows(URL("https://images.example.:8443/a"))
    others = ("a.images.example", "images.example.org", "images.example@other.example")
    assert not any(allows(URL(f"https://{host}/a")) for host in others)


@pytest.mark.parametrize(
    "fields",
    [
        {"allowed_media_networks": ("images.example",)},
        {"allowed_media_domains": ("https://images.example",)},
        {"allowed_local_media_path": ("",)},
    ],
)
def test_a_malformed_allow_list_is_refused_at_start_up(fields):
    with pytest.raises(SetupError, match=next(iter(fields)).replace("_", "-")):
        ImageSettings(**fields)
