"""Tests how a worker chooses and checks its backend, ports and data path, before it loads a model."""

import contextlib
import importlib.util
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.harness.transport_ranks import PAGE, start_rank
from support.harness.transport_ranks import transport_options as options
from support.servers.processes import wait_until
from support.system import namespaces
from twostroke.common.errors import SetupError
from twostroke.common.net.address import PortRange
from twostroke.transfer.transports import availability
from twostroke.transfer.transports.availability import default_backend
from twostroke.transfer.transports.interface import ByteRange
from twostroke.transfer.transports.rdma import imports, nics
from twostroke.transfer.transports.rdma.base import BatchLimits
from twostroke.transfer.transports.rdma.data_path import choose_data_path
from twostroke.transfer.transports.rdma.ports import PortNeeds, reset_on_close
from twostroke.transfer.transports.registry import check_backend, start_transport

NIC = nics.Nic("mlx5_0", 1, "InfiniBand", 400, nics.PciLocation((), 0), None)


@pytest.fixture
def no_nics(monkeypatch):
    monkeypatch.setattr(nics, "list_nics", lambda root: [])


@pytest.fixture
def alone(no_nics):
    with namespaces.private() as namespace, namespace.entered():
        yield namespace


@pytest.fixture
def installed(monkeypatch):
    """The set of packages that `find_spec` reports as installed."""
    names = set()
    monkeypatch.setattr(importlib.util, "find_spec", names.__contains__)
    return names


@pytest.mark.parametrize(
    ("present", "packages", "backend"),
    [
        ([NIC], {"mooncake", "nixl_cu12"}, "mooncake"),
        ([NIC], {"nixl_cu12"}, "nixl"),
        ([NIC], set(), "tcp"),
        ([], {"mooncake", "nixl_cu13"}, "tcp"),
    ],
)
def test_the_default_is_mooncake_or_nixl_only_with_an_rdma_nic(
    monkeypatch, installed, present, packages, backend
):
    monkeypatch.setattr(nics, "list_nics", lambda root: present)
    installed |= packages
    assert default_backend() == backend


@pytest.mark.parametrize(
    ("backend", "cuda", "extra"),
    [("mooncake", None, "mooncake-cpu"), ("mooncake", 13, "mooncake-cu13"), ("nixl", 12, "nixl-cu12")],
)
def test_the_error_for_a_missing_package_names_its_extra(installed, backend, cuda, extra):
    installed.add("nixl_cu13")
    with pytest.raises(SetupError, match=rf'pip install "\.\[{extra}\]"'):
        imports.load(backend, cuda)


@pytest.mark.system
def test_probing_loads_mooncake_and_nixl_only_in_child_processes():
    problems = {found.backend: found.problem for found in availability.probe_backends(None)}
    assert "needs a GPU" in problems.pop("cuda-ipc")
    assert problems == {"tcp": None, "mooncake": None, "nixl": None}
    script = (
        f"import sys, {availability.__name__} as s; s.require_usable('mooncake', None); print(*sys.modules)"
    )
    imported = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert not {"torch", "mooncake"} & set(imported)


def test_a_package_that_cannot_be_imported_says_why(tmp_path, monkeypatch):
    (tmp_path / "mooncake").mkdir()
    (tmp_path / "mooncake/__init__.py").write_text("raise ImportError('libibverbs.so.1: no such file')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(SetupError, match=r"libibverbs\.so\.1.*install the system packages libibverbs1"):
        check_backend("mooncake", False, options())


RDMA_BACKENDS = [pytest.param(name, marks=pytest.mark.system) for name in ("mooncake", "nixl")]


@pytest.mark.parametrize("backend", ["tcp", "cuda-ipc", *RDMA_BACKENDS])
@pytest.mark.parametrize(
    ("given", "flag"),
    [({"require_rdma": True}, "--require-rdma"), ({"ib_device": "mlx5_0"}, "--disaggregation-ib-device")],
)
def test_a_worker_that_asks_for_rdma_never_falls_back(no_nics, backend, given, flag):
    with pytest.raises(SetupError, match=flag):
        check_backend(backend, backend == "cuda-ipc", options(**given))
    with pytest.raises(SetupError, match=flag):
        start_transport(backend, torch.zeros(1), options(**given))


@pytest.mark.system
@pytest.mark.parametrize(
    ("backend", "ports"), [("tcp", "9001"), ("mooncake", "9000-9002"), ("nixl", "9000-9001")]
)
def test_the_error_for_a_busy_port_names_it(alone, backend, ports):
    check_backend(backend, False, options(ports=ports))
    with (
        socket.create_server(("127.0.0.1", 9001)),
        pytest.raises(SetupError, match=r"port 9001 .*in use.*--disaggregation-transfer-port"),
    ):
        check_backend(backend, False, options(ports=ports))


@pytest.mark.system
@pytest.mark.parametrize(
    ("backend", "given", "reason"),
    [
        ("mooncake", {"ports": "9000"}, "3 port"),
        ("mooncake", {"ports": "9000", "receives": False}, "2 port"),
        ("mooncake", {"ports": "40000-40010"}, "from 1024 to 32767"),
        ("nixl", {"ports": "9000"}, "2 port"),
        ("nixl", {"advertised_host": "127.0.0.2"}, "the address that it listens on"),
    ],
)
def test_settings_that_mooncake_or_nixl_cannot_honour_are_refused(alone, backend, given, reason):
    with pytest.raises(SetupError, match=reason):
        check_backend(backend, False, options(**given))


@pytest.mark.system
@pytest.mark.parametrize(("reuses", "engine_ports", "listener_ports"), [(1, 1, 0), (0, 1, 0), (0, 0, 1)])
def test_start_up_waits_for_a_port_that_an_old_connection_holds(
    alone, caplog, reuses, engine_ports, listener_ports
):
    with socket.create_server(("127.0.0.1", 9000)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuses)
        client = socket.create_connection(("127.0.0.1", 9000))
        listener.accept()[0].close()  # which leaves this end in FIN_WAIT2 for a minute

    def reset_once_it_waits():
        with client:
            wait_until(lambda: "waiting up to a minute" in caplog.text)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    with ThreadPoolExecutor(1) as thread, socket.socket() as restarted:
        reset = thread.submit(reset_once_it_waits)
        PortNeeds("mooncake", PortRange(9000, 9000), "127.0.0.1", engine_ports, listener_ports).wait()
        restarted.bind(("127.0.0.1", 9000))
    reset.result()


@pytest.mark.system
def test_a_connection_to_itself_that_was_accepted_late_does_not_hold_a_port(alone):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 9000))
        listener.listen()
        with socket.create_connection(("127.0.0.1", 9000)):
            reset_on_close({9000})
            listener.accept()[0].close()

    def is_free():
        with socket.socket() as restarted, contextlib.suppress(OSError):
            restarted.bind(("127.0.0.1", 9000))
            return True

    wait_until(is_free, timeout_s=20, what="the port, sooner than a TIME_WAIT ends")


@pytest.mark.system
def test_the_path_is_rdma_else_nvlink_on_loopback_else_tcp():
    with namespaces.linked_pair() as (near, _), near.entered():
        cases = [(near.host, True, [NIC]), ("::1", True, []), ("::1", False, []), ("::", True, [])]
        paths = [choose_data_path(options(host=host), on_gpu, found).kind for host, on_gpu, found in cases]
    assert paths == ["rdma", "nvlink", "tcp", "tcp"]


@pytest.mark.system
def test_a_wildcard_host_advertises_the_address_of_the_default_route(alone):
    alone.run("ip", "link", "add", "one", "type", "veth", "peer", "name", "two")
    for number, name in enumerate(("one", "two"), 1):
        alone.run("ip", "address", "add", f"10.0.{number}.1/24", "dev", name)
        alone.run("ip", "link", "set", name, "up")
    for name in ("one", "two"):
        alone.run("ip", "link", "show", name)
    with pytest.raises(SetupError, match=r"10\.0\.1\.1.*--advertise-host"):
        choose_data_path(options(host="0.0.0.0"), False, [])
    alone.run("ip", "route", "add", "default", "dev", "two")
    assert choose_data_path(options(host="0.0.0.0"), False, []).ip == "10.0.2.1"


@pytest.mark.system
def test_mooncake_names_both_ip_versions_when_they_differ():
    with (
        namespaces.private() as alone,
        start_rank(alone, "mooncake", "cpu", False) as sender,
        start_rank(alone, "mooncake", "cpu", True, host="::1") as receiver,
    ):
        outcome = sender.first_outcome(sender.write(sender.open(receiver.endpoint), [(0, 0, PAGE)]))
    assert outcome.settled and "127.0.0.1 and decode at ::1" in outcome.error


def test_batches_keep_within_their_limits_and_lose_no_byte():
    ranges = [ByteRange(0, 100, 25), ByteRange(40, 0, 0)]
    ranges += [ByteRange(50 + n, 200 + 2 * n, 1) for n in range(4)]
    assert list(BatchLimits(batch_bytes=10, batch_ranges=3, batches_in_flight=1).batches(ranges)) == [
        [(0, 100, 10)],
        [(10, 110, 10)],
        [(20, 120, 5), (50, 200, 1), (51, 202, 1)],
        [(52, 204, 1), (53, 206, 1)],
    ]
