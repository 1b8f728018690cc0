"""Tests the choice of RDMA NICs, on the made-up sysfs tree of a host with two CPU sockets."""

import json

import pytest

from twostroke.common.errors import SetupError
from twostroke.transfer.transports.rdma.nics import Gpu, choose_nics, list_nics, named_nics

SWITCH_A = "pci0000:10/0000:10:01.0/0000:11:00.0"
SWITCH_B = "pci0000:10/0000:10:02.0/0000:21:00.0"
GPUS = [Gpu(0, "0000:13:00.0"), Gpu(1, "0000:23:00.0"), Gpu(2, "0000:91:00.0")]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


def add_device(root, path, numa_node, link):
    folder = root / "sys/devices" / path
    write(folder / "numa_node", numa_node)
    (root / link).parent.mkdir(parents=True, exist_ok=True)
    (root / link).symlink_to(folder)


def add_nic(root, name, path, numa_node, state="4: ACTIVE", link_layer="InfiniBand", rate=400, node=True):
    add_device(root, path, numa_node, f"sys/class/infiniband/{name}/device")
    port = root / f"sys/class/infiniband/{name}/ports/1"
    for file, text in {"state": state, "link_layer": link_layer, "rate": f"{rate} Gb/sec (4X NDR)"}.items():
        write(port / file, text)
    write(root / f"sys/class/infiniband_verbs/uverbs{name[-1]}/ibdev", name)
    if node:
        write(root / f"dev/infiniband/uverbs{name[-1]}", "")


@pytest.fixture
def root(tmp_path):
    for gpu, parent, node in zip(GPUS, (SWITCH_A, SWITCH_B, "pci0000:90"), (0, 0, 1), strict=True):
        add_device(tmp_path, f"{parent}/{gpu.pci_address}", node, f"sys/bus/pci/devices/{gpu.pci_address}")
    add_nic(tmp_path, "mlx5_0", f"{SWITCH_A}/0000:14:00.0", 0)
    add_nic(tmp_path, "mlx5_1", f"{SWITCH_B}/0000:24:00.0", 0)
    add_nic(tmp_path, "mlx5_2", f"{SWITCH_B}/0000:25:00.0", 0, link_layer="Ethernet", rate=25)
    add_nic(tmp_path, "mlx5_3", "pci0000:a0/0000:a1:00.0", 1, rate=200)
    add_nic(tmp_path, "mlx5_4", "pci0000:90/0000:92:00.0", 1, state="1: DOWN")
    add_nic(tmp_path, "mlx5_5", "pci0000:90/0000:93:00.0", 1, node=False)
    add_nic(tmp_path, "efa_6", "pci0000:90/0000:94:00.0", 1, link_layer="Unknown")
    return tmp_path


def names(nics):
    return [nic.name for nic in nics]


def test_each_gpu_gets_the_fastest_of_its_nearest_working_nics(root):
    assert [names(choose_nics(None, gpu, root)) for gpu in GPUS] == [["mlx5_0"], ["mlx5_1"], ["mlx5_3"]]
    assert names(choose_nics(None, None, root)) == ["mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3"]


def test_a_host_without_rdma_has_no_nics(tmp_path):
    assert list_nics(tmp_path) == choose_nics(None, GPUS[0], tmp_path) == []


def test_the_list_says_why_a_nic_cannot_be_used(root):
    problems = {nic.name: nic.problem for nic in list_nics(root) if nic.problem}
    assert problems.keys() == {"mlx5_4", "mlx5_5", "efa_6"}
    assert "active" in problems["mlx5_4"] and "/dev/infiniband" in problems["mlx5_5"]
    assert "link layer" in problems["efa_6"]


def test_the_flag_takes_a_name_a_list_and_a_map_inline_or_in_a_file(root):
    by_gpu = json.dumps({"0": "mlx5_3", "1": "mlx5_0, mlx5_2", "2": ["mlx5_1"]})
    write(root / "nics.json", by_gpu)
    assert names(choose_nics("mlx5_2", GPUS[0], root)) == ["mlx5_2"]
    assert names(choose_nics("mlx5_3, mlx5_0", None, root)) == ["mlx5_3", "mlx5_0"]
    for given in (by_gpu, str(root / "nics.json")):
        chosen = [names(choose_nics(given, gpu, root)) for gpu in GPUS]
        assert chosen == [["mlx5_3"], ["mlx5_0", "mlx5_2"], ["mlx5_1"]]
        assert names(named_nics(given, True, root)) == ["mlx5_3", "mlx5_0", "mlx5_2", "mlx5_1"]


@pytest.mark.parametrize(
    ("given", "gpu", "reason"),
    [
        ("mlx5_9", GPUS[0], "names mlx5_9, but this host has efa_6, mlx5_0"),
        ("mlx5_4", GPUS[0], "none of its ports is active"),
        ("mlx5_0,,mlx5_1", GPUS[0], "empty name"),
        ("", GPUS[0], "empty name"),
        ('{"0": "mlx5_0"}', GPUS[1], "add GPU 1"),
        ('{"0": "mlx5_0"}', None, "runs on the CPU"),
        ('{"first": "mlx5_0"}', GPUS[0], "must map GPU numbers"),
        ('{"0": ', GPUS[0], "must map GPU numbers"),
        ("no-such-file.json", GPUS[0], "cannot read"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(root, given, gpu, reason):
    with pytest.raises(SetupError, match=reason) as refusal:
        choose_nics(given, gpu, root)
    assert "--disaggregation-ib-device" in str(refusal.value)
