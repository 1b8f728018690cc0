"""Machines whose NVIDIA GPU torch cannot use, played by a stub driver library."""

import asyncio
import ctypes
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from support.servers.processes import run, start
from twostroke.common.errors import SetupError
from twostroke.deploy.doctor.checks import Host, check_host
from twostroke.deploy.process.child import probe_gpus
from twostroke.deploy.process.cuda_check import TORCH_REQUIREMENT, missing_kernels, require_working_cuda
from twostroke.deploy.process.parent import Gpu
from twostroke.transfer.transports.cuda_ipc import driver as cuda_driver

TESTS = Path(__file__).parents[2]
CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
CUDA_12_6_ARCHITECTURES = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture(scope="module")
def stub_folder(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("driver"), TESTS / "support/system/stub_driver.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source], check=True)
    return folder


@pytest.fixture
def machine(stub_folder, monkeypatch):
    """Gives this process the stub driver, and a torch with the given CUDA version."""

    def describe(*, torch_cuda="13.0", driver=12040, capability=89, init_status=0, torch_works=False):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setenv("STUB_CUDA_VERSION", str(driver))
        monkeypatch.setenv("STUB_COMPUTE_CAPABILITY", str(capability))
        monkeypatch.setenv("STUB_INIT_STATUS", str(init_status))
        monkeypatch.setattr(cuda_driver, "_library", lambda: ctypes.CDLL(stub_folder / "libcuda.so.1"))
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: torch_works)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: divmod(capability, 10))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a card")

    return describe


def pip_command(index):
    url = f"https://download.pytorch.org/whl/{index}"
    words = ["-m", "pip", "install", "--force-reinstall", TORCH_REQUIREMENT, "--index-url", url]
    return shlex.join([sys.executable, *words])


@pytest.mark.system
@pytest.mark.parametrize(
    ("description", "words", "index"),
    [
        ({}, "driver supports CUDA 12.4, but torch .* is built for CUDA 13.0", "cu126"),
        ({"torch_works": True}, "needs a newer driver", "cu126"),  # as with PYTORCH_NVML_BASED_CUDA_CHECK
        ({"driver": 12080, "capability": 120}, "needs a newer driver", "cu128"),
        ({"driver": 12090, "capability": 70}, "needs a newer driver", "cu126"),
        ({"driver": 11080, "torch_cuda": "12.6"}, "upgrade its driver", "cu130"),
        ({"driver": 13020, "torch_cuda": None}, "is built without CUDA", "cu130"),
        ({"driver": 13000}, "cannot initialize", "cu130"),
    ],
)
def test_the_error_ends_with_the_matching_pip_command(machine, description, words, index):
    machine(**description)
    with pytest.raises(SetupError, match=words) as error:
        require_working_cuda()
    assert str(error.value).endswith(pip_command(index)) and "--device cpu" in str(error.value)


@pytest.mark.system
@pytest.mark.parametrize(("torch_cuda", "driver"), [("12.8", 12020), ("12.6", 13000), ("13.2", 13000)])
def test_a_driver_of_the_same_or_a_later_major_version_is_accepted(machine, torch_cuda, driver):
    machine(torch_cuda=torch_cuda, driver=driver, torch_works=True)
    assert require_working_cuda()


@pytest.mark.system
@pytest.mark.parametrize(
    ("status", "has_device_file", "words"),
    [
        (803, False, "different versions"),
        (804, False, "forward compatibility"),
        (802, False, "nvidia-fabricmanager"),
        (999, True, "nvidia-uvm"),
        (34, True, "`stubs` folder"),
        (34, False, None),  # a CUDA image on a machine without a GPU
        (100, False, None),
        (100, True, None),  # a job that was granted none of the machine's GPUs
    ],
)
def test_a_driver_error_matters_only_where_there_is_a_gpu(machine, tmp_path, status, has_device_file, words):
    machine(init_status=status)
    if has_device_file:
        (tmp_path / "nvidia0").touch()
    if words is None:
        assert not require_working_cuda(tmp_path)
    else:
        with pytest.raises(SetupError, match=words):
            require_working_cuda(tmp_path)


@pytest.mark.system
@pytest.mark.parametrize("visible", ["", "-1"])
def test_hidden_gpus_are_not_checked(machine, monkeypatch, visible):
    machine(init_status=803)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert not require_working_cuda()


@pytest.mark.system
@pytest.mark.parametrize(
    ("architectures", "capability", "ending"),
    [
        (CUDA_13_ARCHITECTURES, 89, None),
        (CUDA_13_ARCHITECTURES, 121, None),
        (["sm_90a"], 90, None),
        (["sm_80", "compute_90"], 120, None),
        (CUDA_13_ARCHITECTURES, 70, pip_command("cu126")),
        (CUDA_12_6_ARCHITECTURES, 120, pip_command("cu130")),
        (CUDA_13_ARCHITECTURES, 61, "No supported build of torch runs on compute capability 6.1."),
    ],
)
def test_a_gpu_that_torch_has_no_kernels_for_is_reported(
    machine, monkeypatch, architectures, capability, ending
):
    machine(driver=13000, capability=capability, torch_works=True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    problem = missing_kernels(0)
    assert problem.endswith(ending) if ending else problem is None
    finding = next(check_host(Host([Gpu("a card", 1, 1, problem=problem)], [], "tcp")))
    assert finding.verdict == ("FAIL" if ending else "ok")


def test_the_advice_stays_within_the_bounds_of_the_package():
    dependencies = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]["dependencies"]
    assert TORCH_REQUIREMENT in dependencies


@pytest.fixture
def old_driver(stub_folder):
    """The environment of a machine with a CUDA 12.4 driver, which the installed torch cannot use."""
    return {"LD_LIBRARY_PATH": str(stub_folder), "CUDA_VISIBLE_DEVICES": "0"}


@pytest.mark.system
@pytest.mark.parametrize("command", ["up", "decode"])
def test_start_up_stops_with_the_advice(old_driver, tiny_model, command):
    result = run(command, "--model", tiny_model("llama"), "--port", 0, env=old_driver, timeout_s=120)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].endswith(pip_command("cu126"))


@pytest.mark.system
def test_doctor_fails_with_the_same_advice(old_driver):
    result = run("doctor", env=old_driver)
    (line,) = (line for line in result.stdout.splitlines() if line.split()[1] == "GPUs")
    assert result.returncode == 1 and line.startswith("FAIL") and line.endswith(pip_command("cu126"))


@pytest.mark.system
def test_the_cpu_can_still_be_chosen(old_driver, tiny_model):
    with start("serve", "--model", tiny_model("llama"), "--device", "cpu", env=old_driver) as server:
        assert server.post("/v1/completions", {"prompt": [1, 2, 3], "max_tokens": 2})[0] == 200


@pytest.mark.gpu
@pytest.mark.parametrize(("allocator", "can_map_itself"), [("", True), ("expandable_segments:True", False)])
def test_a_real_gpu_passes_and_says_whether_cuda_ipc_works(monkeypatch, allocator, can_map_itself):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", allocator)
    gpu = asyncio.run(probe_gpus()).gpus[0]
    assert gpu.problem is None and (0 not in gpu.unreachable_by_ipc) == can_map_itself
    cuda_driver.initialize()
    assert divmod(cuda_driver.compute_capability(0), 10) == torch.cuda.get_device_capability(0)
