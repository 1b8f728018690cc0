"""Runs a real Ray cluster of two nodes, in a private network namespace and with a private home folder.

This file also runs as the process that owns the nodes. Each line on its stdin is either an address at which
to add a node, or empty, which asks for the resources that are still in use.
"""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

HEAD, OTHER = "10.3.0.1", "10.3.0.2"  # beyond loopback, so that the cluster key is needed
_NODE = {"num_cpus": 2, "num_gpus": 2, "object_store_memory": 80 * 2**20}  # no GPU is real
_NODE |= {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}
_PR_SET_CHILD_SUBREAPER = 36
_SYSTEM = {
    "prestart_worker_first_driver": False,
    "enable_worker_prestart": False,
    "memory_monitor_refresh_ms": 0,
    # A dead node refuses at once, and a slow one has time.
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 60_000,
}


class RayNodes:
    """The test's handle on the process that owns the nodes."""

    def __init__(self, process, env):
        self._process, self.env = process, env
        self._raylets = {}
        self.add(HEAD)

    def add(self, ip):
        if ip not in self._raylets:
            self.address, self._raylets[ip] = self._ask(ip)

    def leftovers(self):
        """Returns Ray's remaining placement groups and actors, and the nodes with CPUs still in use."""
        return self._ask("")

    def workers(self):
        """Returns every Twostroke process on any node."""
        found = []
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] * any("twostroke.deploy" in word for word in process.cmdline())
        return found

    def remove(self, ip):
        """Kills all of a node's processes at once, as a power cut would."""
        if ip in self._raylets:
            _kill_tree(self._raylets.pop(ip))

    def _ask(self, question):
        print(question, file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, "Ray has stopped"
        return json.loads(line)


@contextlib.contextmanager
def ray_cluster(namespace):
    """Starts the head node, for a caller that has entered the namespace. Pass the result's `env` to `up`."""
    for ip in (HEAD, OTHER):
        namespace.run("ip", "address", "add", f"{ip}/32", "dev", "lo")
    with tempfile.TemporaryDirectory() as home:  # pytest's folders are too long for Ray's sockets
        # Without this file the head asks cloud metadata services, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray finds its address by a route to a public one
            "RAY_AUTH_MODE": "token",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-P", __file__], env=os.environ | env, **pipes) as process:
            try:
                yield RayNodes(process, env)
            finally:
                _kill_tree(process.pid)


def _kill_tree(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _own_nodes():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that `workers` finds orphans too
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for ip in map(str.strip, sys.stdin):
        if ip:
            node = cluster.add_node(
                node_ip_address=ip, **_NODE, _system_config=_SYSTEM if ip == HEAD else None
            )
            answer = [cluster.address, node.all_processes["raylet"][0].process.pid]
        else:
            groups, actors = (
                cluster.global_state.placement_group_table(),
                cluster.global_state.actor_table(None),
            )
            answer = [each["state"] for each in groups.values() if each["state"] != "REMOVED"]
            answer += [each["State"] for each in actors.values() if each["State"] != "DEAD"]
            free = cluster.global_state.available_resources_per_node().values()
            answer += [each for each in free if each.get("CPU") != _NODE["num_cpus"]]
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    _own_nodes()
