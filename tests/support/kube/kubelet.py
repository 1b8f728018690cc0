"""A fake kubelet that runs each pod's command as a local process in its own network namespace.

It honours probes and grace periods. The test's Python environment takes the place of the image. Users,
capabilities and resource limits are not applied.
"""

import base64
import contextlib
import http.client
import json
import os
import queue
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

from ..servers.processes import START_TIMEOUT_S, wait_until
from .control_plane import DEPLOY

NODE = "fake-node"
_INHERITED_ENV = ("PYTHONPATH", "TEST_SCAN_CACHE")


class Kubelet:
    """Registers a node and runs its pods.

    Each pod takes a free namespace from `hosts`, so addresses are reused.
    """

    def __init__(self, plane, hosts, api_port, claims):
        self.plane, self.api_port = plane, api_port
        self.claims = claims  # the folder of each PersistentVolumeClaim
        self.pods = {}  # by uid, and kept after their end
        self.problems = []  # whatever would have restarted or killed a container
        self.free_hosts = queue.SimpleQueue()
        for host in hosts:
            self.free_hosts.put(host)
        self.names = plane.home / "hosts"  # an /etc/hosts in place of the cluster's DNS
        self.names.write_text("127.0.0.1 localhost\n")
        self.is_closed = False
        capacity = {"cpu": "64", "memory": "256Gi", "pods": "32"}
        status = {"capacity": capacity, "conditions": [{"type": "Ready", "status": "True"}]}
        plane.call("POST", "/api/v1/nodes", {"metadata": {"name": NODE}, "status": status})
        plane.call("PATCH", f"/api/v1/nodes/{NODE}", {"spec": {"taints": None}})
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self):
        self.is_closed = True
        for pod in list(self.pods.values()):
            pod.kill()
            print(f"--- pod {pod.name}\n{pod.log}", file=sys.stderr)

    def running(self, **labels):
        return [
            pod
            for pod in list(self.pods.values())
            if pod.thread.is_alive() and labels.items() <= pod.labels.items()
        ]

    def _watch(self):
        path = f"/api/v1/pods?watch=true&resourceVersion=0&fieldSelector=spec.nodeName={NODE}"
        with contextlib.suppress(OSError, http.client.HTTPException), self.plane.open("GET", path) as events:
            for line in events:
                metadata = (pod := json.loads(line)["object"])["metadata"]
                if "uid" not in metadata:
                    self.problems.append(f"the kubelet's watch has failed: {pod}")
                    return
                if metadata["uid"] not in self.pods:
                    self.pods[metadata["uid"]] = Pod(self, pod)
                if "deletionTimestamp" in metadata:
                    self.pods[metadata["uid"]].deleted.set()


class Pod:
    """One pod, which a thread starts, probes and terminates."""

    def __init__(self, kubelet, pod):
        self._kubelet, self._plane = kubelet, kubelet.plane
        self._metadata, self.spec = pod["metadata"], pod["spec"]
        self.name, self.namespace = self._metadata["name"], self._metadata["namespace"]
        self.labels = {key.rpartition("/")[2]: value for key, value in self._metadata["labels"].items()}
        self._scope = f"/api/v1/namespaces/{self.namespace}"
        (self._container,) = self.spec["containers"]
        self._folder = self._plane.home / "pods" / self._metadata["uid"]
        self._folder.mkdir(parents=True)
        (self._folder / "log").touch()
        self._process = self.ip = self.token = None
        self.is_ready, self.deleted = False, threading.Event()
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    @property
    def log(self):
        return (self._folder / "log").read_text(errors="replace")

    @property
    def url(self):
        host = f"[{self.ip}]" if ":" in self.ip else self.ip
        return f"http://{host}:{self._container['ports'][0]['containerPort']}"

    def kill(self):
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _run(self):
        self.host = self._kubelet.free_hosts.get()
        self.ip = self.host.host
        try:
            if "subdomain" in self.spec:
                with self._kubelet.names.open("a") as names:
                    names.write(
                        f"{self.ip} {self.spec['hostname']}.{self.spec['subdomain']}.{self.namespace}\n"
                    )
            for container in self.spec.get("initContainers", ()):
                assert self._start(container).wait() == 0, "an init container has failed"
            self._start(self._container)
            self._report()
            self._probe_until_deleted()
            self._terminate()
            self._plane.call("DELETE", f"{self._scope}/pods/{self.name}?gracePeriodSeconds=0")
        except Exception:
            self._kubelet.problems.append(f"{self.name}: {traceback.format_exc()}\n{self.log}")
        finally:
            self.kill()
            self._kubelet.free_hosts.put(self.host)

    def _report(self):
        conditions = [{"type": "Ready", "status": str(self.is_ready), "lastTransitionTime": _now()}]
        status = {
            "phase": "Running",
            "startTime": self._metadata["creationTimestamp"],
            "conditions": conditions,
        }
        status |= {"podIP": self.ip, "podIPs": [{"ip": self.ip}]}
        self._plane.call("PATCH", f"{self._scope}/pods/{self.name}/status", {"status": status})

    def _probe_until_deleted(self):
        due, failures = {"startupProbe": 0}, {}
        while not self.deleted.wait(0.1):
            assert self._process.poll() is None, f"it has ended with status {self._process.returncode}"
            for kind in [kind for kind, at in due.items() if at <= time.monotonic()]:
                probe = self._container[kind]
                due[kind] = time.monotonic() + probe["periodSeconds"]
                failures[kind] = 0 if self._passes(probe) else failures.get(kind, 0) + 1
                has_failed = failures[kind] >= probe["failureThreshold"]
                if kind == "readinessProbe":
                    if has_failed if self.is_ready else not failures[kind]:
                        self.is_ready = not self.is_ready
                        self._report()
                elif kind == "startupProbe" and not failures[kind]:
                    due = {"readinessProbe": 0, "livenessProbe": 0}
                else:
                    assert not has_failed, f"its {kind} has failed"

    def _passes(self, probe):
        get = probe["httpGet"]
        (port,) = (each["containerPort"] for each in self._container["ports"] if each["name"] == get["port"])
        connection = http.client.HTTPConnection(self.ip, port, timeout=probe["timeoutSeconds"])
        with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
            connection.request("GET", get["path"])
            return 200 <= connection.getresponse().status < 400
        return False

    def _terminate(self):
        pause_s = (
            self._container["lifecycle"]["preStop"]["sleep"]["seconds"]
            if "lifecycle" in self._container
            else 0
        )
        if pause_s:  # on a busy machine, the Service may need longer than the pause to drop the endpoint
            wait_until(lambda: not self._is_an_endpoint() or time.sleep(0.2), START_TIMEOUT_S)
        time.sleep(pause_s)
        self._process.terminate()
        assert self._process.wait(self.spec["terminationGracePeriodSeconds"] - pause_s) == 0

    def _is_an_endpoint(self):
        found = self._plane.call(
            "GET", f"/apis/discovery.k8s.io/v1/namespaces/{self.namespace}/endpointslices"
        )
        endpoints = (endpoint for each in found["items"] for endpoint in each["endpoints"] or ())
        return any(self.ip in each["addresses"] and each["conditions"]["ready"] for each in endpoints)

    def _start(self, container):
        env = {name: os.environ[name] for name in _INHERITED_ENV if name in os.environ}
        env["PATH"] = f"{Path(sys.executable).parent}:{os.defpath}:/usr/sbin"
        env |= {
            "KUBERNETES_SERVICE_HOST": self._plane.host,
            "KUBERNETES_SERVICE_PORT": str(self._kubelet.api_port),
        }
        for source in container.get("envFrom", ()):
            secret = self._plane.call("GET", f"{self._scope}/secrets/{source['secretRef']['name']}")
            env |= {name: base64.b64decode(value).decode() for name, value in secret["data"].items()}
        fields = {"status.podIP": self.ip, "metadata.namespace": self.namespace}
        fields |= {f"metadata.labels['{key}']": value for key, value in self._metadata["labels"].items()}
        for each in container.get("env", ()):
            env[each["name"]] = each.get("value") or fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        words = container["command"] + container.get("args", [])
        words = [re.sub(r"\$\((\w+)\)", lambda found: env.get(found[1], found[0]), word) for word in words]
        script = " && ".join([*map(shlex.join, self._mounts(container, env)), 'exec "$@"'])
        assert not self._kubelet.is_closed
        with (self._folder / "log").open("ab") as log:
            command = [*self.host.prefix, "sh", "-c", script, "sh", *words]
            self._process = subprocess.Popen(
                command, env=env, cwd="/", stdout=log, stderr=log, process_group=0
            )
        return self._process

    def _mounts(self, container, env):
        """Yields the mount commands for the pod's own mount namespace.

        They leave no folder on the machine.
        """
        yield "mount", "--bind", str(self._kubelet.names), "/etc/hosts"
        for parent in ("/run", "/var/cache"):
            yield "mount", "-t", "tmpfs", "tmpfs", parent
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        # /tmp comes last, since it holds the others.
        for mount in sorted(container.get("volumeMounts", ()), key=lambda each: each["mountPath"] == "/tmp"):
            source, target = self._volume(volumes[mount["name"]]), mount["mountPath"]
            assert target in ("/tmp", "/dev/shm") or target.startswith(("/var/run/", "/var/cache/")), target
            image = (
                sys.prefix,
                DEPLOY.parent,
                *":".join(env.get(name, "") for name in _INHERITED_ENV).split(":"),
            )
            for path in (Path(each) for each in image if Path(each).is_relative_to(target)):
                yield "mount", "--mkdir", "--rbind", str(path), str(source / path.relative_to(target))
            yield "mount", "--mkdir", "--rbind", str(source), target
            if mount.get("readOnly"):
                yield "mount", "-o", "remount,bind,ro", target
        if container["securityContext"]["readOnlyRootFilesystem"]:
            yield "mount", "-o", "remount,bind,ro", "/"

    def _volume(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            return self._kubelet.claims[claim["claimName"]]
        folder = self._folder / volume["name"]
        folder.mkdir(exist_ok=True)
        if "projected" in volume:  # the API server adds it for the service account
            path = f"{self._scope}/serviceaccounts/{self.spec['serviceAccountName']}/token"
            self.token = self._plane.call("POST", path, {"spec": {}})["status"]["token"]
            (folder / "token").write_text(self.token)
            (folder / "ca.crt").write_bytes(self._plane.certificate.read_bytes())
        else:
            assert "emptyDir" in volume, volume
        return folder


def _now():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
