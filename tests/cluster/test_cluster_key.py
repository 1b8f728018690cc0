"""The cluster key protects every worker socket, also in the middle of a key rotation.

The cluster runs on two hosts, which are joined by an IPv6 fabric and by an IPv4 management link.
"""

import contextlib
import re
import secrets
import socket
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import zmq

import twostroke
from support.harness.handoff_pair import IDENTITY
from support.models.tiny_models import random_prompts, reference_tokens
from support.servers.clusters import CPU, STRICT, generate_together, kv_bytes, sockets_in, wait_until_empty
from support.servers.processes import open_request, start
from support.system import namespaces
from twostroke.common.auth.cluster_key import NO_KEY, ClusterKeys
from twostroke.common.errors import SetupError
from twostroke.common.net import zmq_sockets
from twostroke.common.net.address import ANY_PORT, Address, listen
from twostroke.common.protocol.engine import Import, Sampling, Submit, decode_from_engine, encode
from twostroke.transfer.bootstrap import Route, serve_bootstrap

OLD, NEW = "the-old-cluster-key", "the-new-cluster-key"
MANAGEMENT = "10.9.0.1", "10.9.0.2"
HTTP, TOKEN, BOOTSTRAP, CONTROL, TRANSFER, ROUTER = range(7000, 7006)


@pytest.fixture(scope="module")
def started(tiny_model):
    """Starts the cluster.

    Prefill listens on every interface and advertises the fabric. Decode listens only on the fabric.
    """
    with namespaces.linked_pair() as (near, far), contextlib.ExitStack() as stack:
        near.run(
            "ip", "link", "add", "manage", "type", "veth", "peer", "name", "manage", "netns", far.paths[0]
        )
        for end, address in zip((near, far), MANAGEMENT, strict=True):
            end.run("ip", "address", "add", f"{address}/24", "dev", "manage")
            end.run("ip", "link", "set", "manage", "up")

        def run(host, keys, *arguments):
            with host.entered():
                return stack.enter_context(start(*arguments, env={"TWOSTROKE_CLUSTER_KEY": keys}))

        flags = ("--model", tiny_model("llama"), *CPU, "--max-total-tokens", 1024, "--log-level", "debug")
        flags += ("--port", HTTP, "--token-port", TOKEN, "--allowed-peers", "fd00:2::/64")
        flags += ("--disaggregation-transfer-backend", "tcp", "--disaggregation-control-port", CONTROL)
        addresses = ("--host", "::", "--advertise-host", near.host)
        addresses += ("--disaggregation-bootstrap-port", BOOTSTRAP)
        prefill = run(near, f"{OLD},{NEW}", "prefill", *flags, *addresses)
        decode = run(
            far, NEW, "decode", *flags, "--disaggregation-transfer-port", TRANSFER, "--host", far.host
        )
        urls = ("--prefill", f"http://{MANAGEMENT[0]}:{HTTP}", "--decode", Address(far.host, HTTP).url)
        router = run(far, f"{NEW},{OLD}", "router", *urls, *STRICT, "--host", MANAGEMENT[1], "--port", ROUTER)
        with far.entered():
            router.wait_ready()
        yield SimpleNamespace(near=near, far=far, prefill=prefill, decode=decode, router=router)


@pytest.fixture
def cluster(started, tiny_model):
    """Runs the test on the decode worker's host, and checks afterwards that the cluster still works."""
    with started.far.entered():
        yield started
        prompts = random_prompts(70, 5)
        expected = [reference_tokens(tiny_model("llama"), prompt, 8) for prompt in prompts]
        received = kv_bytes(started.decode)
        assert generate_together(started.router, prompts, 8) == expected
        assert kv_bytes(started.decode) > received
        wait_until_empty(started.decode)


@pytest.fixture
def dealer(cluster):
    """Yields a ZMQ socket with its own context. The shared context's thread is outside the namespace."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as sock:
        yield sock


@pytest.mark.system
def test_only_the_named_ports_are_open_and_peers_meet_on_the_advertised_interface(cluster):
    near, far = cluster.near, cluster.far
    generate_together(cluster.router, random_prompts(40), 2)
    assert sockets_in(near, "listening") == {f"*:{port}" for port in (HTTP, TOKEN, BOOTSTRAP, CONTROL)}
    assert sockets_in(far, "listening") == {
        f"{MANAGEMENT[1]}:{ROUTER}",
        *(f"[{far.host}]:{port}" for port in (HTTP, TOKEN, CONTROL, TRANSFER)),
    }
    assert sockets_in(near, "established") >= {f"[{near.host}]:{port}" for port in (TOKEN, CONTROL)}
    assert f"[{far.host}]:{TRANSFER}" in sockets_in(far, "established")


@pytest.mark.system
@pytest.mark.parametrize("port", [TOKEN, CONTROL])
def test_a_socket_drops_junk_and_peers_without_the_key(cluster, dealer, port):
    address = Address(cluster.near.host, port)
    with socket.create_connection((address.host, port)) as junk:
        junk.sendall(b"junk\r\n\r\n" * 20)
    for wrong_trust in (NO_KEY, ClusterKeys.parse("not-the-cluster-key")):
        with pytest.raises(SetupError, match="does not share"):
            zmq_sockets.connect(dealer, address, wrong_trust, 10)
    zmq_sockets.connect(dealer, address, ClusterKeys.parse(OLD), 10)


@pytest.mark.system
@pytest.mark.parametrize(
    ("host", "keys", "cause"),
    [
        ("fd00:2::2", OLD, "its cluster key differs"),
        ("fd00:2::2", "", "it has no cluster key"),
        (MANAGEMENT[1], NEW, f"{MANAGEMENT[1]} is not among --allowed-peers fd00:2::/64"),
    ],
)
def test_decode_refuses_a_prefill_worker_at_once_and_says_why(cluster, dealer, host, keys, cause):
    listener = listen(host, ANY_PORT, "")
    serve_bootstrap(listener, Route("boot", IDENTITY, host, 9), ClusterKeys.parse(keys))
    zmq_sockets.connect(dealer, Address(cluster.far.host, TOKEN), ClusterKeys.parse(NEW), 10)
    handoff = Import(secrets.randbits(63), Address(host, listener.getsockname()[1]))
    dealer.send(encode(Submit("request", [1, 2, 3], Sampling(2), handoff)))
    assert dealer.poll(30_000)
    (event,) = decode_from_engine(dealer.recv()).events
    assert event.failure.status == 503 and cause in event.failure.message
    assert cause in cluster.decode.log


@pytest.mark.system
def test_the_key_is_in_no_command_line_log_or_reply(cluster):
    servers = cluster.prefill, cluster.decode, cluster.router
    processes = [each for server in servers for each in (psutil.Process(server.pid), *server.descendants())]
    texts = [" ".join(process.cmdline()) for process in processes] + [server.log for server in servers]
    for port, path, status in ((HTTP, "server_info", 200), (HTTP, "metrics", 200), (BOOTSTRAP, "route", 403)):
        with open_request(f"{Address(cluster.near.host, port).url}/{path}") as response:
            assert response.status == status
            texts.append(f"{response.headers}{response.read()}")
    assert not [text for text in texts if OLD in text or NEW in text]


def test_no_source_file_can_unpickle():
    """The one exception reads a draft head's tensors. test_draft_heads.py shows that it runs no code."""
    root = Path(twostroke.__file__).parent
    folders = ("common", "engine", "transfer", "prefill", "decode", "router", "deploy")
    pickling = re.compile(
        r"^\s*(import|from) (\w*pickle|marshal|dill|shelve)\b|_pyobj\(|torch\.load\(|"
        r"\b(broadcast|scatter|send|recv)_object_list\(|gather_object\("
    )
    sources = [path for folder in folders for path in (root / folder).rglob("*.py")]
    assert len(sources) > 100
    found = [
        (str(path.relative_to(root)), line.strip())
        for path in sources
        for line in path.read_text().splitlines()
        if pickling.search(line)
    ]
    assert found == [
        ("engine/loader/checkpoint.py", 'stored = torch.load(path, "cpu", weights_only=True, mmap=True)')
    ]
