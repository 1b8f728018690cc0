"""Checks the rendered Helm chart, the manifests and the Dockerfile, without a cluster."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support.kube.control_plane import CHART, DEPLOY, run_tool
from support.kube.releases import REQUIRED
from support.kube.variants import VARIANTS
from twostroke import __version__
from twostroke.deploy.cli.main import parse

VARIABLES = {"POD_IP": "fd00::2", "POD_NAMESPACE": "ns", "NODE_RANK": "1", "LWS_LEADER_ADDRESS": "w-0.w.ns"}


@pytest.fixture
def helm(tmp_path):
    def run(*words, values=None, check=True):
        return run_tool(tmp_path, "helm", *words, "--values=-", given=REQUIRED | (values or {}), check=check)

    return run


def objects_of(helm, values):
    found = yaml.safe_load_all(helm("template", "v", CHART, values=values).stdout)
    return {(each["kind"], each["metadata"]["name"].removeprefix("v-")): each for each in found if each}


def pods_in(objects):
    """Returns each component's pod template. For a LeaderWorkerSet, that is the leader's."""
    return {
        name: each["spec"].get("template") or each["spec"]["leaderWorkerTemplate"]["leaderTemplate"]
        for (kind, name), each in objects.items()
        if kind in ("Deployment", "LeaderWorkerSet")
    }


def settings_of(pod):
    (container,) = pod["spec"]["containers"]
    words = container["command"][1:] + container["args"]
    return parse([re.sub(r"\$\((\w+)\)", lambda found: VARIABLES[found[1]], word) for word in words])[1]


@pytest.mark.system
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_passes_the_linter_and_its_commands_parse(variant, helm, capsys):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=VARIANTS[variant]).stdout
    pods = pods_in(objects_of(helm, VARIANTS[variant]))
    assert pods.keys() == {"router", "prefill", "decode"}
    for pod in pods.values():
        pause_s = pod["spec"]["containers"][0].get("lifecycle", {"preStop": {"sleep": {"seconds": 0}}})
        needed_s = pause_s["preStop"]["sleep"]["seconds"] + settings_of(pod).shutdown_grace_period_secs
        assert pod["spec"]["terminationGracePeriodSeconds"] > needed_s
    assert not capsys.readouterr().err


@pytest.mark.system
def test_the_routers_get_the_url_of_their_response_store(helm):
    pods = pods_in(objects_of(helm, {"router": {"responseStoreUrl": "redis://valkey:6380"}}))
    assert settings_of(pods["router"]).response_store.redis_url[:2] == ("valkey", 6380)


@pytest.mark.system
def test_a_pool_adds_to_the_shared_values_and_gets_its_devices(helm):
    pods = pods_in(objects := objects_of(helm, VARIANTS["rdma"]))
    replicas = [objects["Deployment", role]["spec"].get("replicas") for role in ("prefill", "decode")]
    assert replicas == [None, 0]
    prefill, decode = settings_of(pods["prefill"]), settings_of(pods["decode"])
    assert (prefill.engine.tp_size, prefill.engine.page_size, prefill.require_rdma) == (4, 16, True)
    assert (decode.engine.tp_size, decode.engine.page_size) == (2, 32)
    assert decode.engine.max_total_tokens == 2000000
    (container,) = pods["decode"]["spec"]["containers"]
    assert container["resources"] == {"limits": {"memory": "64Gi", "nvidia.com/gpu": 2, "rdma/hca": 1}}
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert pods["decode"]["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"] == "fabric-0,fabric-1"
    assert "nodeSelector" in pods["decode"]["spec"] and "nodeSelector" not in pods["prefill"]["spec"]


@pytest.mark.system
def test_pipeline_stages_divide_the_gpus_of_a_worker(helm):
    pods = pods_in(objects_of(helm, {"prefill": {"hosts": 2, "gpus": 4, "stages": 2}}))
    engine = settings_of(pods["prefill"]).engine
    assert (engine.tp_size, engine.pp_size, engine.ranks_per_host) == (4, 2, 4)


@pytest.mark.system
def test_attention_ranks_span_hosts_and_the_router_may_reach_those_of_every_pod(helm):
    decode = {"hosts": 2, "attnDpSize": 16, "args": ["--moe-a2a-backend=torch"]}
    objects = objects_of(
        helm, {"workers": {"gpus": 8}, "prefill": {"attnDpSize": 2, "epSize": 4}, "decode": decode}
    )
    follower = objects["LeaderWorkerSet", "decode"]["spec"]["leaderWorkerTemplate"]["workerTemplate"]
    settings = [
        settings_of(pod) for pod in (pods_in(objects)["prefill"], pods_in(objects)["decode"], follower)
    ]
    sizes = [(each.engine.tp_size, each.engine.attn_dp_size, each.engine.ep_size) for each in settings]
    assert sizes == [(8, 2, 4), (16, 16, 16), (16, 16, 16)]
    policy = objects["NetworkPolicy", "workers"]["spec"]
    assert policy["podSelector"]["matchLabels"].items() <= follower["metadata"]["labels"].items()
    (from_routers,), ports = policy["ingress"][1]["ports"], settings[2].token_port
    assert from_routers["port"] <= ports.first and ports.last <= from_routers["endPort"]


@pytest.mark.system
def test_the_routers_rollout_waits_for_the_slowest_pool(helm):
    objects = objects_of(helm, {"decode": {"startupSeconds": 7200}})
    assert objects["Deployment", "router"]["spec"]["progressDeadlineSeconds"] > 7200


@pytest.mark.system
def test_an_autoscaler_alone_sets_the_size_of_its_pool(helm):
    objects = objects_of(helm, VARIANTS["keda"])
    assert settings_of(pods_in(objects)["prefill"]).engine.device == "cpu"
    for role, threshold in (("prefill", "8192"), ("decode", "0.7")):
        spec = objects["ScaledObject", role]["spec"]
        assert "replicas" not in objects[spec["scaleTargetRef"]["kind"], role]["spec"]
        assert spec["triggers"][0]["metadata"]["threshold"] == threshold


@pytest.mark.system
def test_only_workers_take_the_hosts_network_and_without_ipc_lock_none_is_root(helm):
    specs = {name: pod["spec"] for name, pod in pods_in(objects_of(helm, VARIANTS["host network"])).items()}
    assert {name for name, spec in specs.items() if spec.get("hostNetwork")} == {"prefill", "decode"}
    assert all(spec["containers"][0]["securityContext"]["runAsNonRoot"] for spec in specs.values())


@pytest.mark.system
def test_an_empty_peer_list_admits_nobody(helm):
    objects = objects_of(helm, VARIANTS["ipv6"])
    assert "ingress" not in objects["NetworkPolicy", "router"]["spec"]
    assert [len(rule["from"]) for rule in objects["NetworkPolicy", "workers"]["spec"]["ingress"]] == [1, 1]


@pytest.mark.system
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"model": ""}, "model is required"),
        ({"image": {"router": "r"}}, "image.worker is required"),
        ({"model": "/var/cache/models/m"}, "needs the modelVolume"),
        ({"decode": {"replica": 2}}, "replica"),
        ({"decode": {"autoscaling": {"target": 70}}}, "target"),
        ({"workers": {"autoscaling": {"enabled": True}}}, "autoscaling"),
        ({"prefill": {"autoscaling": {"enabled": True, "minReplicas": 5}}}, "more minReplicas than"),
        ({"prefill": {"autoscaling": {"enabled": True}}, "autoscaler": {"kind": "keda"}}, "prometheusUrl"),
        ({"workers": {"args": ["--port", 1]}}, "cannot hold --port"),
        ({"workers": {"args": ["--pp-size=2"]}}, "set `stages`"),
        ({"decode": {"gpus": 4, "stages": 3}}, "3 stages cannot divide the 4 GPUs of a decode worker"),
        ({"decode": {"gpus": 4, "attnDpSize": 3}}, "attnDpSize 3 cannot divide the TP size 4 of a decode"),
        ({"prefill": {"gpus": 4, "stages": 2, "attnDpSize": 2}}, "both attnDpSize and stages"),
        ({"router": {"podSpec": {"volumes": []}}}, "cannot hold volumes"),
        ({"rdma": {"networks": "fabric"}}, "need rdma.enabled"),
        ({"decode": {"args": ["--speculative-algorithm", "NEXTN"]}}, "only one pool has an MTP"),
        ({"prefill": {"args": ['--speculative-config={"method": "eagle3"}']}}, "only one pool has an MTP"),
        ({"decode": {"args": ["--enable-deterministic-inference"]}}, "only one pool has"),
        ({"workers": {"args": ["--enable-deterministic-inference"]}, "decode": {"gpus": 2}}, "one TP size"),
    ],
)
def test_the_error_names_an_invalid_value(values, cause, helm):
    result = helm("template", "v", CHART, values=values, check=False)
    assert result.returncode and cause in result.stderr


@pytest.mark.system
def test_the_manifests_and_the_version_are_current(tmp_path):
    values = CHART.with_name("manifests-values.yaml")
    rendered = run_tool(tmp_path, "helm", "template", "twostroke", CHART, "--values", values).stdout
    assert rendered == CHART.with_name("manifests.yaml").read_text(), "run `make manifests`"
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_the_dockerfile_passes_its_linter():
    hadolint = Path(sys.executable).with_name("hadolint")
    result = subprocess.run([hadolint, DEPLOY / "Dockerfile"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")


def test_the_routers_image_takes_every_dependency_but_torch():
    script = re.search(r"python -c '(.*?)'", (DEPLOY / "Dockerfile").read_text(), re.DOTALL)[1]
    script = script.replace("\\\n", "").replace("/source", str(DEPLOY.parent))
    names = re.findall(r"^[\w-]+", subprocess.check_output([sys.executable, "-c", script], text=True), re.M)
    assert {"transformers", "kubernetes-asyncio"} <= set(names) and "torch" not in names
