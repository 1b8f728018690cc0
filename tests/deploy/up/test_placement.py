"""How `up` assigns GPUs, cores, memory and a transfer backend to its workers."""

import os

import pytest

from twostroke.common.errors import SetupError
from twostroke.common.net.address import ANY_PORT, PortRange
from twostroke.deploy.cli.main import parse
from twostroke.deploy.process.environment import usable_cores
from twostroke.deploy.process.parent import Gpu
from twostroke.deploy.server import replicas
from twostroke.deploy.up.placement import GIB, plan_workers


def gpu(total_gib=80, free_gib=None):
    return Gpu("card", (total_gib if free_gib is None else free_gib) * GIB, total_gib * GIB)


def plan(flags="", gpus=(), cores=8):
    return plan_workers(parse(f"up --model m {flags}".split())[1], "::1", gpus, cores)


def engines(name, flags="", gpus=(), cores=8):
    return [getattr(worker.engine, name) for worker in plan(flags, gpus, cores).values()]


def test_workers_get_their_role_a_free_loopback_port_and_the_users_flags():
    workers = plan(
        "--decode 2 --host :: --allow-unauthenticated --port 8123 --page-size 8 --token-port 70-79"
    )
    assert {name: worker.disaggregation_mode for name, worker in workers.items()} == {
        "prefill-0": "prefill",
        "decode-0": "decode",
        "decode-1": "decode",
    }
    assert workers["prefill-0"].disaggregation_bootstrap_port == ANY_PORT
    for worker in workers.values():
        assert (worker.host, worker.port, worker.allow_unauthenticated) == ("::1", ANY_PORT, False)
        assert (worker.engine.page_size, worker.token_port) == (8, PortRange(70, 79))


HOPPER = Gpu("card", 80 * GIB, 80 * GIB, supports_pdmux=True)


@pytest.mark.parametrize(
    ("flags", "gpus"), [("", [HOPPER]), ("--base-gpu-id 1", [HOPPER] * 2), ("--enable-pdmux", [gpu()] * 2)]
)
def test_a_single_gpu_gets_one_pdmux_worker_with_all_of_its_memory(flags, gpus):
    (worker,) = plan(f"{flags} --speculative-algorithm NGRAM", gpus).values()
    assert (worker.disaggregation_mode, worker.disaggregation_transfer_backend) == ("null", None)
    assert worker.engine.enable_pdmux and worker.engine.draft_tokens
    assert (worker.engine.device, worker.engine.mem_fraction_static) == ("cuda", 0.88)


@pytest.mark.parametrize("gpus", [[], [gpu()], [HOPPER] * 2], ids=["none", "older", "two"])
def test_other_machines_get_a_worker_for_each_phase(gpus):
    assert engines("enable_pdmux", "", gpus) == [False, False]


@pytest.mark.parametrize(
    "flags",
    [
        "--prefill 1",
        "--decode 1",
        "--disaggregation-transfer-backend tcp",
        "--disaggregation-enable-kv-checksum",
        "--local-prefill-tokens 0",
        "--disable-single-role-fallback",
        "--require-rdma",
    ],
)
def test_a_flag_about_the_hand_off_keeps_a_worker_for_each_phase(flags, capsys):
    assert list(plan(flags, [HOPPER])) == ["prefill-0", "decode-0"]
    with pytest.raises(SystemExit):
        plan(f"{flags} --enable-pdmux", [HOPPER])
    assert f"cannot go with {flags.split()[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        "--disable-cuda-graph",
        "--chunked-prefill-size -1",
        "--tp 2 --gpu-id-step 0",
        "--dp-size 2 --gpu-id-step 0",
    ],
)
def test_a_flag_that_does_not_suit_pdmux_keeps_a_worker_for_each_phase(flags):
    assert list(plan(flags, [HOPPER])) == ["prefill-0", "decode-0"]


def test_every_worker_gets_the_ports_of_both_roles_since_it_may_be_switched():
    for worker in plan("--disaggregation-bootstrap-port 70 --disaggregation-transfer-port 80").values():
        assert worker.disaggregation_bootstrap_port == PortRange(70, 70)
        assert worker.disaggregation_transfer_port == PortRange(80, 80)


@pytest.mark.parametrize(
    ("flags", "cores", "threads"),
    [
        ("", 8, [4, 4]),
        ("--decode 2", 8, [3, 3, 2]),
        ("--decode 2", 2, [1, 1, 1]),
        ("--cpu-threads 6", 8, [6, 6]),
    ],
)
def test_cores_are_divided(flags, cores, threads):
    assert engines("cpu_threads", flags, cores=cores) == threads


def test_host_memory_is_divided():
    assert engines("mem_fraction_static") == [0.25, 0.25]
    assert engines("mem_fraction_static", "--decode 3 --mem-fraction-static 0.8") == [0.2] * 4


@pytest.mark.parametrize(
    ("flags", "gpu_count", "places"),
    [
        ("", 1, [0, 0]),
        ("", 8, [0, 1]),
        ("--base-gpu-id 2 --prefill 2", 8, [2, 3, 4]),
        ("--base-gpu-id 1", 2, [1, 1]),
        ("--prefill 2 --decode 2", 2, [0, 0, 1, 1]),
        ("--decode 5", 2, [0, 1, 1, 1, 1, 1]),
        ("--prefill 5", 3, [0, 1, 0, 1, 0, 2]),
        ("--tp 2 --dp-size 2", 8, [0, 4]),
        ("--tp 2 --dp-size 2", 7, [0, 0]),
        ("--tp 2 --pp 2", 8, [0, 4]),
        ("--tp 2 --decode 2 --base-gpu-id 1", 8, [1, 3, 5]),
        ("--dp-size 2 --gpu-id-step 2", 7, [0, 4]),
        ("--tp 2 --dp-size 2 --gpu-id-step 0", 2, [0, 1]),
    ],
)
def test_workers_spread_over_gpus_and_roles_stay_apart(flags, gpu_count, places):
    assert engines("base_gpu_id", flags, [gpu()] * gpu_count) == places


@pytest.mark.parametrize(
    ("flags", "gpus", "shares"),
    [
        ("", [gpu(), gpu()], [0.88, 0.88]),
        ("", [gpu()], [0.44, 0.44]),
        ("--decode 3", [gpu()], [17 / 80] * 4),
        ("", [gpu(80, 46)], [0.25, 0.25]),
        ("--decode 2", [gpu(80, 23), gpu()], [0.25, 0.44, 0.44]),
        ("--mem-fraction-static 0.5", [gpu()], [0.25, 0.25]),
        ("--dp-size 2", [gpu(), gpu(80, 23), gpu(), gpu()], [0.25, 0.88]),
        ("--tp 2 --gpu-id-step 0", [gpu()], [34 / 80] * 2),
        ("--pp 2 --gpu-id-step 0", [gpu()], [34 / 80] * 2),
    ],
)
def test_a_gpus_free_memory_is_divided(flags, gpus, shares):
    assert engines("mem_fraction_static", flags, gpus) == pytest.approx(shares)


@pytest.mark.parametrize(
    ("flags", "gpus", "device", "backend"),
    [
        ("", [], "cpu", "tcp"),
        ("", [gpu()], "cuda", "cuda-ipc"),
        ("--disaggregation-transfer-backend tcp", [gpu()], "cuda", "tcp"),
    ],
)
def test_the_backend_follows_the_device_unless_it_is_named(flags, gpus, device, backend):
    for worker in plan(flags, gpus).values():
        assert (worker.engine.device, worker.disaggregation_transfer_backend) == (device, backend)


@pytest.mark.parametrize(
    ("flags", "gpus", "cause"),
    [
        ("--device cuda", [], "no GPU"),
        ("--disaggregation-transfer-backend cuda-ipc", [], "on the CPU"),
        ("--base-gpu-id 1", [gpu()], "the last GPU is 0"),
        ("--tp 2 --dp-size 2", [gpu()] * 3, "needs the GPUs 0, 1, 2, 3, but the last is 2"),
        ("--allowed-peers 10.0.0.0/8", [], "::1 is not among --allowed-peers"),
        ("", [gpu(80, 6)], "GPU 0 has 6.0 GiB free"),
        ("--mem-fraction-static 0.9", [gpu(80, 40)], "72.0 GiB, but GPU 0 has 40.0 GiB free"),
    ],
)
def test_a_placement_that_does_not_fit_the_machine_is_refused(flags, gpus, cause):
    with pytest.raises(SetupError, match=cause):
        plan(flags, gpus)


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/a/b", {"a/cpu.max": "350000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        (
            "2:cpu,cpuacct:/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            4,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_usable_cores_respect_affinity_and_quota(cgroup, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    contents = {"proc/self/cgroup": cgroup} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(("free_gib", "fraction"), [(90, 0.25), (20, 0.1)])
def test_cpu_workers_divide_no_more_ram_than_is_free(monkeypatch, free_gib, fraction):
    monkeypatch.setattr(replicas, "host_memory", lambda: (free_gib * GIB, 100 * GIB))
    settings = replicas.within_free_ram(parse(["up", "--model", "m"])[1])
    workers = plan_workers(settings, "::1", (), 8).values()
    assert [worker.engine.mem_fraction_static for worker in workers] == [fraction] * 2


def test_only_decode_workers_speculate():
    flags = "--speculative-algorithm STANDALONE --speculative-draft-model-path d --speculative-num-steps 2"
    assert engines("speculative_draft_model_path", flags) == [None, "d"]
    assert engines("draft_tokens", flags) == [0, 2]


def test_prefill_workers_get_a_draft_head_too():
    flags = "--speculative-algorithm EAGLE3 --speculative-draft-model-path h"
    assert engines("speculative_draft_model_path", flags) == ["h", "h"]
    assert engines("draft_tokens", "--speculative-algorithm NEXTN") == [3, 3]
