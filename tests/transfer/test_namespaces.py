"""Tests `support/system/namespaces.py`, on which the tests of real networks rely."""

import os
import socket
import subprocess

import pytest

from support.system import namespaces

pytestmark = pytest.mark.system  # network namespaces


def interfaces():
    return sorted(name for _, name in socket.if_nameindex())


def test_a_thread_and_its_children_are_in_the_namespace_only_during_the_block():
    before = interfaces(), os.listdir("/sys/class/net"), os.getcwd()
    with pytest.raises(KeyError), namespaces.linked_pair() as (near, _), near.entered():
        assert interfaces() == [namespaces.LINK, "lo"]
        assert subprocess.check_output(["ls", "/sys/class/net"], text=True).split() == interfaces()
        raise KeyError
    assert (interfaces(), os.listdir("/sys/class/net"), os.getcwd()) == before


def test_a_prefixed_command_keeps_its_pid_and_working_directory(tmp_path):
    with namespaces.private() as alone:
        command = [*alone.prefix, "sh", "-c", "echo $$; pwd; ls /sys/class/net"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as process:
            assert process.stdout.read().split() == [str(process.pid), str(tmp_path), "lo"]


def test_the_link_carries_only_ipv6_and_can_be_rate_limited():
    with namespaces.linked_pair() as (near, far):
        near.shape(10**6)
        assert "rate 8Mbit" in near.run("tc", "qdisc", "show", "dev", namespaces.LINK)
        with far.entered():
            listener = socket.create_server((far.host, 0), family=socket.AF_INET6)
        with listener, near.entered(), socket.create_connection(listener.getsockname()[:2], 10) as client:
            assert client.getsockname()[0] == near.host
        near.shape(None)
        assert "tbf" not in near.run("tc", "qdisc", "show", "dev", namespaces.LINK)
        assert near.run("ip", "-4", "address", "show", namespaces.LINK) == ""
