"""Network namespaces that act as test hosts: one alone, two on an IPv6 link, or many on a switch.

They need root. Only open file descriptors keep them alive, so none outlives the test's processes.
"""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

LINK = "link0"  # the interface's name at both ends

_CLONE_FS, _CLONE_NEWNS, _CLONE_NEWNET = 0x200, 0x20000, 0x40000000
_MS_REC, _MS_PRIVATE = 0x4000, 0x40000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_KINDS = ("net", "mnt")
_libc = ctypes.CDLL(None, use_errno=True)


def _call(name, *arguments):
    if getattr(_libc, name)(*arguments):
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}; network namespaces need root with CAP_SYS_ADMIN")


def current_paths():
    """Returns the paths with which another process can `join` the calling thread's namespaces."""
    return [f"/proc/{os.readlink('/proc/thread-self')}/ns/{kind}" for kind in _KINDS]


def _open_current():
    return [os.open(path, os.O_RDONLY) for path in current_paths()]


def _create():
    """Moves the calling thread into new namespaces permanently, and returns their descriptors."""
    _call("unshare", _CLONE_NEWNET | _CLONE_NEWNS)
    _call("mount", None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None)
    # UCX finds interfaces in sysfs, which shows those of the namespace that mounted it.
    _call("mount", b"sysfs", b"/sys", b"sysfs", ctypes.c_ulong(0), None)
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    return _open_current()


def _switch(descriptors):
    folder = os.getcwd()
    _call("unshare", _CLONE_FS)  # threads that share a working folder cannot change their mounts
    for descriptor in descriptors:
        _call("setns", descriptor, 0)
    os.chdir(folder)


def join(paths):
    """Moves the calling thread permanently into the namespaces at `Namespace.paths`."""
    _switch([os.open(path, os.O_RDONLY) for path in paths])


class Namespace:
    """One test host: a network namespace, and a mount namespace for its sysfs."""

    def __init__(self, descriptors):
        self._descriptors = descriptors
        self.host = "127.0.0.1"  # on a link, the address of this end

    @property
    def prefix(self):
        """The arguments to put before a command to run it here. The command keeps the pid of the child."""
        mount = 'mount -t sysfs sysfs /sys && exec "$@"'
        return ("nsenter", f"--net={self.paths[0]}", "unshare", "--mount", "sh", "-c", mount, "sh")

    @contextlib.contextmanager
    def entered(self):
        """Moves the calling thread inside for the block. Sockets and processes created there stay inside."""
        outside = _open_current()
        try:
            _switch(self._descriptors)
            yield self
        finally:
            _switch(outside)
            for descriptor in outside:
                os.close(descriptor)

    @property
    def paths(self):
        """The paths that `join` needs, in a process that was started outside."""
        return [f"/proc/{os.getpid()}/fd/{descriptor}" for descriptor in self._descriptors]

    def run(self, *command):
        """Runs a command inside, and returns its output."""
        with self.entered():
            result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        assert result.returncode == 0, f"{command}: {result.stderr}"
        return result.stdout

    def shape(self, bytes_per_s):
        """Limits the rate at which this host sends over its link. None removes the limit."""
        if bytes_per_s is None:
            self.run("tc", "qdisc", "replace", "dev", LINK, "root", "pfifo")
            return
        burst = max(2**17, int(bytes_per_s / 250))  # a whole offloaded segment, and a timer tick's worth
        limit = ("rate", f"{int(bytes_per_s * 8)}bit", "burst", burst, "limit", 2**24)
        self.run("tc", "qdisc", "replace", "dev", LINK, "root", "tbf", *limit)


@contextlib.contextmanager
def private():
    """Creates a namespace that has only loopback, for IPv4 and IPv6."""
    with ThreadPoolExecutor(1) as thread:
        descriptors = thread.submit(_create).result()
    try:
        yield Namespace(descriptors)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


@contextlib.contextmanager
def linked_pair():
    """Creates two namespaces that reach each other at their `host`, over IPv6 only."""
    with private() as near, private() as far:
        near.run("ip", "link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", far.paths[0])
        for number, end in enumerate((near, far), 1):
            end.host = f"fd00:2::{number}"
            end.run("ip", "link", "set", LINK, "addrgenmode", "none")  # a link-local address would need DAD
            end.run("ip", "address", "add", f"{end.host}/64", "dev", LINK, "nodad")
            end.run("ip", "link", "set", LINK, "up")
        for end in (near, far):
            end.run("ip", "link", "show", LINK)  # the query makes the kernel notice the carrier
        yield near, far


class Switch:
    """An IPv4 network of namespaces on a bridge in `centre`. It drops blocked frames silently."""

    def __init__(self, centre, hosts):
        self.centre, self.hosts = centre, hosts
        self._ports = {host: f"port{number}" for number, host in enumerate(hosts)}
        centre.run("ip", "link", "add", LINK, "address", "02:00:00:00:00:01", "type", "bridge")
        for host, port in self._ports.items():
            centre.run(
                "ip", "link", "add", port, "type", "veth", "peer", "name", LINK, "netns", host.paths[0]
            )
            centre.run("ip", "link", "set", port, "master", LINK, "up")
        for number, host in enumerate((centre, *hosts), 1):
            host.host = f"10.2.0.{number}"
            host.run("ip", "address", "add", f"{host.host}/24", "dev", LINK)
            host.run("ip", "link", "set", LINK, "up")

    def part(self, hosts, apart=True):
        """Stops these hosts from reaching each other, or undoes that. They still reach all others."""
        for host in hosts:
            setting = ("type", "bridge_slave", "isolated", "on" if apart else "off")
            self.centre.run("ip", "link", "set", self._ports[host], *setting)

    def plug(self, hosts, plugged):
        """Connects these hosts to the switch, or disconnects them."""
        for host in hosts:
            self.centre.run("ip", "link", "set", self._ports[host], "up" if plugged else "down")


@contextlib.contextmanager
def switched(count):
    """Creates a `Switch` with `count` hosts."""
    with contextlib.ExitStack() as stack:
        centre, *hosts = (stack.enter_context(private()) for _ in range(count + 1))
        yield Switch(centre, hosts)
