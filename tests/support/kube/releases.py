"""Installs the Helm chart as a user would, and imitates the Service and the LeaderWorkerSet controller."""

import contextlib
import copy
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from twostroke.common.net.address import Address

from ..servers.clusters import stream
from ..servers.processes import START_TIMEOUT_S, wait_until
from .control_plane import CHART

REQUIRED = {"model": "org/model", "image": {"router": "router:test", "worker": "worker:test"}}
# Other projects' custom resources. Their controllers do not run, and the API server accepts any fields.
_CUSTOM_KINDS = {
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "ScaledObject": "keda.sh/v1alpha1",
    "PodMonitor": "monitoring.coreos.com/v1",
}


def define_custom_kinds(plane):
    for kind, api in _CUSTOM_KINDS.items():
        (group, version), plural = api.split("/"), f"{kind.lower()}s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
        spec["versions"] = [{"name": version, "served": True, "storage": True, "schema": schema}]
        definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        plane.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        wait_until(lambda path=f"/apis/{api}/{plural}": _is_served(plane, path), what=f"the kind {kind}")


def _is_served(plane, path):
    with plane.open("GET", path) as response:
        return response.status == 200


class Release:
    """One installed Helm release, in a Kubernetes namespace of the same name."""

    def __init__(self, kubelet, name, values):
        self.kubelet, self.plane, self.name = kubelet, kubelet.plane, name
        self._turns = itertools.count()
        self._helm("install", REQUIRED | values, "--create-namespace")

    def upgrade(self, values):
        self._helm("upgrade", values, "--reuse-values")

    def kubectl(self, *words):
        return self.plane.run("kubectl", "--namespace", self.name, *words).stdout

    def get(self, api, kind, name=""):
        return self.plane.call("GET", f"{api}/namespaces/{self.name}/{kind}/{name}")

    def pods(self, component):
        return self.kubelet.running(instance=self.name, component=component)

    def wait_until(self, condition, what):
        def is_met():
            assert not self.kubelet.problems, self.kubelet.problems[0]
            return condition() or time.sleep(0.2)  # most conditions ask the API server

        return wait_until(is_met, START_TIMEOUT_S, what)

    def wait_for_pods(self, *, replacing=(), **counts):
        def is_complete(component):
            pods = self.pods(component)
            return len(pods) == counts[component] and all(p.is_ready and p not in replacing for p in pods)

        self.wait_until(lambda: all(map(is_complete, counts)), f"the pods {counts}")

    def routers(self):
        """Returns the routers that are ready endpoints of the Service."""
        return [
            SimpleNamespace(url=Address(endpoint["addresses"][0], each["ports"][0]["port"]).url)
            for each in self.get("/apis/discovery.k8s.io/v1", "endpointslices")["items"]
            for endpoint in each["endpoints"] or ()
            if endpoint["conditions"]["ready"]
        ]

    def answer(self, prompt, count):
        """Sends a request to the Service's next endpoint, and returns its tokens."""
        routers = self.routers()
        assert routers, "the Service has no endpoint"
        with stream(routers[next(self._turns) % len(routers)], prompt, count) as events:
            *_, last = events
        assert "error" not in last, last
        return last["output_ids"]

    @contextlib.contextmanager
    def under_load(self, prompt, expected, may_pause=lambda: False):
        """Runs two clients that check every answer. They slow down while `may_pause()`, to save CPU time."""
        ended = threading.Event()

        def client():
            while True:
                assert self.answer(prompt, len(expected)) == expected
                if ended.wait(2 if may_pause() else 0):
                    return

        with ThreadPoolExecutor(2) as threads:
            clients = [threads.submit(client) for _ in range(2)]
            try:
                yield
            finally:
                ended.set()
        for each in clients:
            each.result()

    def create_group(self, role):
        """Creates the pods of one multi-host worker, as the LeaderWorkerSet controller would."""
        name = f"{self.name}-{role}"
        group = self.get(f"/apis/{_CUSTOM_KINDS['LeaderWorkerSet']}", "leaderworkersets", name)
        templates = group["spec"]["leaderWorkerTemplate"]
        for index in reversed(range(templates["size"])):
            pod = copy.deepcopy(templates["workerTemplate" if index else "leaderTemplate"])
            pod["metadata"]["name"] = f"{name}-0-{index}" if index else f"{name}-0"
            pod["metadata"]["labels"]["leaderworkerset.sigs.k8s.io/worker-index"] = str(index)
            pod["spec"] |= {"hostname": pod["metadata"]["name"], "subdomain": name}
            leader = {"name": "LWS_LEADER_ADDRESS", "value": f"{name}-0.{name}.{self.name}"}
            for container in pod["spec"]["initContainers"] + pod["spec"]["containers"]:
                container["env"] = [leader, *container.get("env", ())]
            self.plane.call("POST", f"/api/v1/namespaces/{self.name}/pods", pod)

    def _helm(self, verb, values, *flags):
        self.plane.run("helm", verb, self.name, CHART, "-n", self.name, "--values=-", *flags, given=values)
