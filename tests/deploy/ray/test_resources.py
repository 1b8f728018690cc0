"""Tests the Ray resources that a worker reserves, and the settings that its hosts get."""

import sys

import pytest

from support.servers import processes
from twostroke.common.errors import SetupError
from twostroke.common.net.address import ANY_PORT, Address
from twostroke.deploy.cli.main import parse
from twostroke.deploy.ray.resources import (
    Node,
    Placement,
    WorkerResources,
    settings_for_hosts,
    worker_resources,
)


def settings_of(flags):
    return parse(f"up --ray auto --model m {flags}".split())[1]


def nodes_with(*free):
    """Returns nodes with 8 GPUs and 8 CPUs, of which each given pair is free."""
    return [
        Node(f"10.0.0.{number}", {"GPU": 8, "CPU": 8}, {"GPU": gpus, "CPU": cpus})
        for number, (gpus, cpus) in enumerate(free, 1)
    ]


GPUS, CPUS = nodes_with((8, 8)), [Node("10.0.0.9", {"CPU": 8}, {"CPU": 8})]


def hosts_of(flags, nodes, role="decode"):
    settings = settings_of(flags)
    resources = worker_resources(settings, nodes)
    placements = [
        Placement(f"10.0.0.{number + 1}", [], 16, 7000 + number, "") for number in range(resources.hosts)
    ]
    return settings_for_hosts(settings, resources, role, placements)


@pytest.mark.parametrize(
    ("flags", "nodes", "resources"),
    [
        ("", CPUS, "1 CPU on one node"),
        ("--tp 2 --cpu-threads 6", CPUS, "6 CPU on one node"),
        ("--device cuda", CPUS, "1 GPU and 1 CPU on one node"),
        ("--device cpu", GPUS, "1 CPU on one node"),
        ("--tp 2 --dp-size 2", CPUS + GPUS, "4 GPU and 4 CPU on one node"),
        ("--tp 2 --gpu-id-step 0", GPUS, "1 GPU and 2 CPU on one node"),
        ("--tp 16 --nnodes 2", GPUS, "8 GPU and 8 CPU on each of 2 nodes"),
        ("--tp 4 --dp-size 4 --enable-dp-attention", GPUS, "4 GPU and 4 CPU on one node"),
        ("--tp 16 --dp-size 16 --enable-dp-attention --nnodes 2", GPUS, "8 GPU and 8 CPU on each of 2 nodes"),
        ("--tp 2 --pp 4 --nnodes 2", GPUS, "4 GPU and 4 CPU on each of 2 nodes"),
    ],
)
def test_a_worker_takes_a_gpu_and_a_cpu_for_each_rank(flags, nodes, resources):
    assert str(worker_resources(settings_of(flags), nodes)) == resources


@pytest.mark.parametrize(
    ("hosts", "free", "room", "lack"),
    [
        (1, [(4, 8), (3, 8)], 3, "GPUs"),
        (1, [(1, 8), (1, 8)], 0, "GPUs"),
        (1, [(8, 3)], 1, "CPUs"),
        (1, [(0, 0)], 0, "GPUs and CPUs"),
        (1, [(8, 0), (0, 8)], 0, "nodes with both free"),
        (2, [(8, 8)], 0, "nodes"),
        (2, [(8, 8), (2, 8)], 1, "GPUs"),
        (2, [(4, 8), (2, 8), (2, 8)], 2, "GPUs"),
    ],
)
def test_a_shortage_names_what_is_lacking(hosts, free, room, lack):
    resources, nodes = WorkerResources({"GPU": 2, "CPU": 2}, hosts), nodes_with(*free)
    assert resources.shortage(room, nodes) is None
    shortage = resources.shortage(room + 1, nodes)
    assert shortage.startswith(f"Ray lacks {lack} for {room + 1} more worker(s)")
    assert f"10.0.0.1 has {free[0][0]} of 8 GPU and {free[0][1]} of 8 CPU" in shortage


def test_the_hosts_of_a_worker_listen_at_their_nodes_and_meet_at_the_first():
    hosts = hosts_of("--tp 4 --nnodes 2 --host 0.0.0.0 --port 8123 --ssl-certfile c --ssl-ca-certs a", GPUS)
    assert [(host.host, host.engine.node_rank) for host in hosts] == [("10.0.0.1", 0), ("10.0.0.2", 1)]
    for host in hosts:
        assert (host.engine.device, host.engine.dist_init_addr) == ("cuda", Address("10.0.0.1", 7000))
        assert (host.port, host.ssl_certfile, host.ssl_ca_certs) == (ANY_PORT, None, None)
        assert host.disaggregation_transfer_backend is None


def test_every_host_gets_the_sizes_of_dp_attention():
    hosts = hosts_of("--tp 16 --dp-size 8 --enable-dp-attention --moe-a2a-backend torch --nnodes 2", GPUS)
    assert [(each.dp_size, each.engine.attn_dp_size, each.engine.ep_size) for each in hosts] == [
        (1, 8, 16)
    ] * 2


def test_a_cpu_worker_has_memory_in_proportion_to_its_cpus():
    (host,) = hosts_of("--cpu-threads 4", CPUS)
    assert (host.engine.device, host.engine.cpu_threads, host.engine.mem_fraction_static) == ("cpu", 4, 0.125)


def test_a_relative_path_leads_to_the_same_folder_on_a_node(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m").mkdir()
    (host,) = hosts_of("--tokenizer-path org/name", CPUS)
    assert (host.engine.model_path, host.served_model_name) == (str(tmp_path / "m"), "m")
    assert host.tokenizer_path == "org/name"


def test_a_node_finds_the_store_the_draft_model_and_the_certificates_for_redis(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "draft").mkdir()
    store = "--enable-hierarchical-cache --ssl-ca-certs /ca.pem --hicache-storage-backend"
    draft = "--speculative-algorithm STANDALONE --speculative-draft-model-path draft"
    (host,) = hosts_of(f"{store} file --hicache-storage-path pages {draft}", CPUS)
    assert (host.hicache.hicache_storage_path, host.ssl_ca_certs) == (str(tmp_path / "pages"), None)
    assert host.engine.speculative_draft_model_path == str(tmp_path / "draft")
    (host,) = hosts_of(f"{store} redis --hicache-storage-path rediss://store", CPUS)
    assert (host.hicache.hicache_storage_path, host.ssl_ca_certs) == ("rediss://store", "/ca.pem")


def test_a_node_does_not_connect_to_the_routers_response_store():
    (host,) = hosts_of("--response-store-url rediss://store", CPUS)
    assert host.response_store.redis_url is None


def test_every_node_that_may_get_a_worker_must_be_an_allowed_peer():
    assert hosts_of("--allowed-peers 10.0.0.1", GPUS + CPUS)[0].allowed_peers.networks == ("10.0.0.1/32",)
    with pytest.raises(SetupError, match=r"10\.0\.0\.9 is not among --allowed-peers"):
        worker_resources(settings_of("--device cpu --allowed-peers 10.0.0.1"), GPUS + CPUS)
    with pytest.raises(SetupError, match=r"10\.0\.0\.1 is not among --allowed-peers"):
        hosts_of("--device cuda --allowed-peers 10.0.0.9", CPUS)  # a node that has joined since


def test_without_the_ray_package_the_ray_flag_fails_with_one_line(tiny_model):
    hidden = "import sys; sys.modules['ray'] = None; from twostroke.deploy.cli.main import main; main()"
    flags = ("--ray", "auto", "--model", tiny_model("qwen3"), "--port", 0)
    result = processes.run("up", *flags, command=(sys.executable, "-c", hidden))
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "--ray needs the package ray" in result.stderr


def test_tracing_is_turned_off_on_the_nodes():
    (host,) = hosts_of("--enable-trace --otlp-traces-endpoint collector:4317 --log-format json", CPUS)
    assert (host.telemetry.traces, host.telemetry.log_format) == (False, "json")
