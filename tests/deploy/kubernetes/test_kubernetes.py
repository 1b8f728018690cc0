"""Installs the Helm chart on a real control plane, whose pods are real routers and workers.

The tests share one release, and must run in order.
"""

import contextlib
import copy
import itertools
import json
import random
from pathlib import Path

import pytest
import yaml

from support.kube import metrics_adapter
from support.kube.control_plane import CHART, DEPLOY, PORT, ControlPlane
from support.kube.kubelet import NODE, Kubelet
from support.kube.releases import REQUIRED, Release, define_custom_kinds
from support.kube.variants import VARIANTS
from support.models import tiny_models
from support.servers.clusters import SPLIT
from support.servers.processes import get_json, open_request, read_metric
from support.servers.relay import Relay
from support.system import namespaces

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]  # network namespaces and Kubernetes
(PROMPT,) = tiny_models.random_prompts(70)
TOKENS = 48
ROLES = "prefill", "decode"


@pytest.fixture(scope="module")
def switch():
    with namespaces.switched(8) as switch, switch.centre.entered():
        yield switch


@pytest.fixture(scope="module")
def plane(switch, tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("kubernetes"), switch.centre.host) as plane:
        plane.start_api_server()
        define_custom_kinds(plane)
        metrics_adapter.start_adapter(plane)
        plane.start_controllers()
        yield plane


@pytest.fixture(scope="module")
def relay(plane):
    """Yields a relay between the pods and the API server, with which a test can break a watch."""
    with contextlib.closing(Relay((plane.host, PORT), (plane.host, 0))) as relay:
        yield relay


@pytest.fixture(scope="module")
def model(tiny_model):
    return Path(tiny_model("llama"))


@pytest.fixture(scope="module")
def expected(model):
    return tiny_models.reference_tokens(str(model), PROMPT, TOKENS)


@pytest.fixture(scope="module")
def kubelet(plane, switch, relay, model):
    with contextlib.closing(Kubelet(plane, switch.hosts, relay.port, {"models": model})) as kubelet:
        yield kubelet


def values_for(*router_flags, **more):
    # A request must be handed off to succeed, and a busy machine must not look like a dead worker.
    strict_routing = ["--disable-single-role-fallback", "--health-check-timeout-secs=60", *SPLIT]
    flags = ["--max-total-tokens", 1024, "--cpu-threads=1", "--disaggregation-timeout=60"]
    return more | {
        "model": "/var/cache/models",
        "modelVolume": {"persistentVolumeClaim": {"claimName": "models"}},
        "workers": {"gpus": 0, "args": flags, "minReadySeconds": 2},
        "router": {"replicas": 1, "preStopSeconds": 3, "args": [*strict_routing, *router_flags]},
    }


def claim_model(plane, namespace):
    """Creates a bound claim for the model's volume, without which the scheduler would place no pod."""
    spec = {"accessModes": ["ReadWriteMany"]}
    volume = spec | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": "/unused"}}
    plane.call("POST", "/api/v1/persistentvolumes", {"metadata": {"name": namespace}, "spec": volume})
    spec |= {"volumeName": namespace, "resources": {"requests": {"storage": "1Gi"}}}
    metadata = {"name": "models", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    plane.call(
        "POST", f"/api/v1/namespaces/{namespace}/persistentvolumeclaims", {"metadata": metadata, "spec": spec}
    )


@pytest.fixture(scope="module")
def release(kubelet):
    release = Release(kubelet, "llm", values_for("--policy=round_robin", allowedPeers=["10.2.0.0/24"]))
    claim_model(release.plane, release.name)
    release.wait_for_pods(router=1, prefill=1, decode=1)
    release.wait_until(release.routers, "the Service's endpoints")
    return release


def listed(router):
    return {each["url"] for each in get_json(f"{router.url}/workers")["workers"] if each["is_healthy"]}


def wait_until_listed(release):
    workers = {pod.url for role in ("prefill", "decode") for pod in release.pods(role)}
    release.wait_until(lambda: listed(*release.pods("router")) == workers, f"the router to list {workers}")


def dry_run_errors(plane, objects, namespace="default"):
    """Returns the errors and warnings of a server-side dry run."""
    found = []
    for each in objects:
        api = "api/v1" if each["apiVersion"] == "v1" else f"apis/{each['apiVersion']}"
        plural = f"{each['kind'].lower()}s".replace("policys", "policies")
        path = f"/{api}/namespaces/{namespace}/{plural}?dryRun=All&fieldValidation=Strict"
        with plane.open("POST", path, each) as response:
            found += response.headers.get_all("Warning", [])
            found += [] if response.status == 201 else [json.load(response)["message"]]
    return found


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_api_server_accepts_each_variant(variant, plane):
    text = plane.run("helm", "template", "v", CHART, "--values=-", given=REQUIRED | VARIANTS[variant]).stdout
    objects = list(filter(None, yaml.safe_load_all(text)))
    for group in [
        each["spec"]["leaderWorkerTemplate"] for each in objects if each["kind"] == "LeaderWorkerSet"
    ]:
        header = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"generateName": "t"}}
        objects += [header | {"template": group[name]} for name in ("leaderTemplate", "workerTemplate")]
    assert dry_run_errors(plane, objects) == []


def test_the_manifests_meet_the_restricted_standard_and_a_misspelt_field_would_not_pass(plane):
    labels = {"pod-security.kubernetes.io/warn": "restricted"}
    plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": "strict", "labels": labels}})
    objects = list(filter(None, yaml.safe_load_all((DEPLOY / "kubernetes" / "manifests.yaml").read_text())))
    assert dry_run_errors(plane, objects, "strict") == []
    misspelt, lax = (copy.deepcopy(next(o for o in objects if o["kind"] == "Deployment")) for _ in range(2))
    misspelt["spec"]["replica"] = 1
    del lax["spec"]["template"]["spec"]["securityContext"]
    errors = " ".join(dry_run_errors(plane, [misspelt, lax], "strict"))
    assert 'unknown field "spec.replica"' in errors and "would violate PodSecurity" in errors


def test_helm_install_serves_a_request(release, expected):
    assert release.answer(PROMPT, TOKENS) == expected
    assert read_metric(release.pods("decode")[0].url, "twostroke_kv_transfer_bytes_total") > 0
    stranger = {"url": "http://10.2.0.200:8100", "worker_type": "decode"}
    with open_request(f"{release.routers()[0].url}/workers", stranger) as response:
        assert response.status == 403 and b"no cluster key" in response.read()


def test_the_routers_account_may_only_list_and_watch_the_pods_of_its_namespace(release):
    (router,), (worker,) = release.pods("router"), release.pods("decode")

    def status(method, path):
        with release.plane.open(method, f"/api/v1/{path}", token=router.token) as response:
            return response.status

    assert status("GET", "namespaces/llm/pods") == 200 and worker.token is None
    refused = ["pods", "namespaces/default/pods", "namespaces/llm/secrets", "namespaces/llm/secrets/llm-keys"]
    assert [status("GET", path) for path in refused] == [403] * 4
    assert status("DELETE", f"namespaces/llm/pods/{worker.name}") == 403


def test_the_network_policy_allows_every_connection_of_the_router(release):
    policy = release.get("/apis/networking.k8s.io/v1", "networkpolicies", "llm-workers")
    (ports,) = next(rule["ports"] for rule in policy["spec"]["ingress"] if "router" in str(rule["from"]))
    sockets = release.pods("router")[0].host.run("ss", "-Htn", "state", "established").splitlines()
    peers = [line.split()[3].rpartition(":") for line in sockets]
    dialled = {(host, int(port)) for host, _, port in peers if host != release.plane.host}
    assert len({host for host, _ in dialled}) == 2
    assert all(ports["port"] <= port <= ports["endPort"] for _, port in dialled)


def test_kubectl_scale_fails_no_request_even_across_a_broken_watch(release, expected, relay):
    def is_loading():
        return sum(pod.is_ready for pod in release.pods("decode")) < 2

    with release.under_load(PROMPT, expected, is_loading):
        relay.cut()
        release.kubectl("scale", "deployment/llm-decode", "--replicas=2")
        release.upgrade({})  # which must leave that size alone
        release.wait_for_pods(decode=2)
        wait_until_listed(release)
        for pod in release.pods("decode"):
            release.wait_until(
                lambda p=pod: read_metric(p.url, "twostroke_generation_tokens_total"), "tokens"
            )
        release.kubectl("scale", "deployment/llm-decode", "--replicas=1")
        release.wait_for_pods(decode=1)
        wait_until_listed(release)
    assert "the watch of pods" in release.pods("router")[0].log


def test_a_rolling_update_of_every_pod_fails_no_request(release, expected):
    old, keys = release.kubelet.running(), release.get("/api/v1", "secrets", "llm-keys")["data"]

    def are_loading():
        return not any(pod.is_ready and pod not in old for pod in release.kubelet.running())

    with release.under_load(PROMPT, expected, are_loading):
        release.upgrade({"image": {"router": "router:next", "worker": "worker:next"}})
        release.wait_for_pods(router=1, prefill=1, decode=1, replacing=old)
    wait_until_listed(release)
    assert all("] drained" in pod.log for pod in old)
    assert release.get("/api/v1", "secrets", "llm-keys")["data"] == keys


@pytest.fixture(scope="module")
def prometheus(plane):
    return metrics_adapter.start_prometheus(plane)


def autoscaler(release, role):
    return release.get("/apis/autoscaling/v2", "horizontalpodautoscalers", f"llm-{role}")["status"]


def cordon_node(plane, is_cordoned):
    """Cordons or uncordons the node. New pods then stay pending, which saves CPU time."""
    plane.call("PATCH", f"/api/v1/nodes/{NODE}", {"spec": {"unschedulable": is_cordoned}})


def test_an_autoscaler_grows_the_pool_whose_signal_is_high(release, expected, prometheus):
    def have_signals():
        return all("pods" in str(autoscaler(release, role).get("currentMetrics")) for role in ROLES)

    scaling = {"enabled": True, "maxReplicas": 2}
    values = {"prefill": {"autoscaling": scaling}, "decode": {"autoscaling": scaling | {"target": 0.01}}}
    release.upgrade(values)
    release.wait_until(have_signals, "both signals")
    assert autoscaler(release, "decode")["desiredReplicas"] == 1
    with release.under_load(PROMPT, expected):
        release.wait_until(lambda: autoscaler(release, "decode")["desiredReplicas"] == 2, "the autoscaler")

    # KEDA would ask the same Prometheus for one number a pool.
    values |= REQUIRED | {"autoscaler": VARIANTS["keda"]["autoscaler"]}
    text = release.plane.run("helm", "template", "llm", CHART, "-n", "llm", "--values=-", given=values).stdout
    signals = {
        each["metadata"]["name"]: metrics_adapter.query(each["spec"]["triggers"][0]["metadata"]["query"])
        for each in yaml.safe_load_all(text)
        if each and each["kind"] == "ScaledObject"
    }
    assert len(signals["llm-prefill"]) == len(signals["llm-decode"]) == 1
    assert 0 < signals["llm-decode"][0][1] < 1
    release.wait_for_pods(prefill=1, decode=2)
    wait_until_listed(release)


def test_queued_prompts_grow_the_prefill_pool(release, prometheus):
    numbers = itertools.count()

    def has_grown():
        release.answer(random.Random(next(numbers)).choices(PROMPT, k=400), 1)
        return release.get("/apis/apps/v1", "deployments", "llm-prefill")["status"]["replicas"] == 2

    cordon_node(release.plane, True)
    release.upgrade({"prefill": {"autoscaling": {"target": 0.1}}})
    release.wait_until(has_grown, "a second prefill pod")
    prometheus.kill()


def test_a_disruption_budget_lets_one_decode_pod_go_and_keeps_the_other(release, expected):
    def evict(pod):
        path = f"/api/v1/namespaces/llm/pods/{pod.name}/eviction"
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        with release.plane.open("POST", path, eviction) as response:
            return response.status

    def allowed():
        budget = release.get("/apis/policy/v1", "poddisruptionbudgets", "llm-decode")
        return budget["status"]["disruptionsAllowed"]

    first, second = release.pods("decode")
    release.wait_until(allowed, "the budget")
    with release.under_load(PROMPT, expected):
        assert (evict(first), evict(second)) == (201, 429)
        release.wait_for_pods(decode=1)
    assert evict(second) == 429


def test_helm_uninstall_ends_every_pod_cleanly(release):
    release.plane.run("helm", "uninstall", release.name, "-n", release.name)
    release.wait_for_pods(router=0, prefill=0, decode=0)
    cordon_node(release.plane, False)
    assert not release.kubelet.problems


def test_a_worker_spans_hosts_over_ipv6_behind_mini_lb(kubelet, switch, expected):
    for number, host in enumerate((switch.centre, *switch.hosts), 1):
        host.host = f"fd00:2::{number}"
        host.run("ip", "address", "add", f"{host.host}/64", "dev", namespaces.LINK, "nodad")
    release = Release(kubelet, "wide", values_for("--mini-lb", ipv6=True, decode={"hosts": 2}))
    claim_model(release.plane, release.name)
    release.wait_until(lambda: release.get("/api/v1", "serviceaccounts", "default"), "the default account")
    release.create_group("decode")
    release.wait_for_pods(router=1, prefill=1, decode=2)
    (router,) = release.wait_until(release.routers, "the Service's endpoints")
    assert router.url.startswith("http://[fd00:2::")
    assert listed(router) == {pod.url for pod in kubelet.running() if "role" in pod.labels}
    assert len(get_json(f"{router.url}/workers")["workers"]) == 2
    assert release.answer(PROMPT, TOKENS) == expected
