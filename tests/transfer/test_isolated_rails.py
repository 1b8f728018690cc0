"""Tests the error of a failed RDMA write.

Mooncake and NIXL are stubs, on a fabric where no NIC reaches another.
"""

import os
import queue
import socket
import threading
from unittest.mock import MagicMock

import pytest
import torch

from support.harness.transport_ranks import transport_options
from twostroke.deploy.doctor.handoff_check import with_advice
from twostroke.transfer.transports.interface import ByteRange
from twostroke.transfer.transports.rdma import mooncake, nics, nixl, writer
from twostroke.transfer.transports.registry import start_transport


def stub_mooncake(failing_call):
    def new_engine():
        engine = MagicMock()
        engine.listener = socket.create_server(("127.0.0.1", 0))  # for Mooncake's handshake
        engine.get_rpc_port.return_value = engine.listener.getsockname()[1]
        engine.initialize.return_value = engine.register_memory.return_value = 0
        engine.send_probe.return_value = -1 if failing_call == "handshake" else 0
        engine.transfer_check_status.return_value = {"read": -1, "silence": 0}.get(failing_call, 1)
        engine.batch_transfer_sync_write.return_value = -1
        return engine

    return MagicMock(TransferEngine=new_engine)


def stub_nixl(failing_call):
    module = MagicMock()
    agent, error = module.nixlAgent.return_value, RuntimeError("NIXL_ERR_BACKEND")
    agent.getLocalMD.return_value = agent.loadRemoteMD.return_value = b"an agent"
    if failing_call == "connect":
        agent.loadRemoteMD.side_effect = error
    agent.getXferStatus.side_effect = [module.NIXL_SUCCESS, error] if failing_call == "write" else error
    return module


def start(backend, nic, receives, timeout_s):
    options = transport_options(receives, ib_device=nic, stall_timeout_s=timeout_s)
    return start_transport(backend, torch.zeros(64, dtype=torch.uint8), options)


@pytest.fixture
def failure_of_a_write(monkeypatch):
    """Prefill has the NIC mlx5_0 and decode has mlx5_4. Returns the failure as `doctor` shows it."""
    found = [
        nics.Nic(name, 1, "Ethernet", 400, nics.PciLocation((), -1), None) for name in ("mlx5_0", "mlx5_4")
    ]
    monkeypatch.setattr(nics, "list_nics", lambda root: found)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # both engines are configured through it

    def write(backend, failing_call, before_write=lambda: None):
        module, stub = {"mooncake": (mooncake, stub_mooncake), "nixl": (nixl, stub_nixl)}[backend]
        monkeypatch.setattr(module, "load", lambda *_: stub(failing_call))
        timeout_s = 1 if failing_call == "silence" else 30
        prefill = start(backend, "mlx5_0", False, timeout_s)
        decode = start(backend, "mlx5_4", True, timeout_s)
        channel, outcomes = prefill.open(decode.endpoint), queue.Queue()
        before_write()
        channel.write(1, [ByteRange(0, 0, 64)], outcomes.put)
        error = outcomes.get(timeout=60).error
        channel.on_peer_exit()
        return with_advice(f"the KV transfer failed: {error}")

    return write


@pytest.mark.parametrize(
    ("backend", "failing_call"),
    [
        ("mooncake", "read"),
        ("mooncake", "silence"),
        ("mooncake", "write"),
        ("nixl", "connect"),
        ("nixl", "read"),
        ("nixl", "write"),
    ],
)
def test_the_failure_names_both_nics_and_blames_no_port(failure_of_a_write, backend, failing_call):
    failure = failure_of_a_write(backend, failing_call)
    assert "from prefill's NIC mlx5_0 to decode's NIC mlx5_4" in failure and "rails" in failure
    assert "transfer ports" not in failure and "transfer-port" not in failure


def test_a_time_out_during_a_reconnect_reports_why_the_last_probe_failed(failure_of_a_write, monkeypatch):
    """The channel connects when it opens. Its probe times out, and the write's own attempt then hangs."""
    connect, probed, test_ended = writer.connect_to_listener, threading.Event(), threading.Event()

    def connect_once(endpoint, _):
        if probed.is_set():
            test_ended.wait()
        return connect(endpoint, 60)

    monkeypatch.setattr(writer, "connect_to_listener", connect_once)
    monkeypatch.setattr(writer.RdmaWriter, "_drop_unsent_on_exit", lambda _: probed.set())
    failure = failure_of_a_write("mooncake", "silence", before_write=lambda: probed.wait(60))
    test_ended.set()
    assert "from prefill's NIC mlx5_0 to decode's NIC mlx5_4" in failure


def test_a_closed_handshake_port_is_not_blamed_on_the_rails(failure_of_a_write):
    failure = failure_of_a_write("mooncake", "handshake")
    assert "transfer ports of both workers" in failure and "rails" not in failure
