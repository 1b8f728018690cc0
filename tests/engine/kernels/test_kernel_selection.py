"""Tests which kernels a GPU gets, and that every install within our version bounds gets the tuned ones."""

import re
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from packaging.requirements import Requirement

from twostroke.engine.kernels.selection import TESTED_TRITON_RELEASES, choice_of_kernels

ROOT = Path(__file__).parents[3]
DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
BOUNDS = {each.name: each.specifier for each in map(Requirement, DEPENDENCIES)}


@pytest.mark.parametrize(
    ("capability", "dtype", "triton_version", "is_tuned", "words"),
    [
        ((9, 0), torch.bfloat16, "3.6.0", True, "the tuned Hopper kernels with the Gluon GEMM"),
        ((9, 0), torch.float16, "3.9.0", True, "the tuned Hopper kernels with the Gluon GEMM"),
        ((9, 0), torch.bfloat16, "3.60.0", False, "the Gluon GEMM needs Triton 3.6 to 3.9"),
        ((9, 0), torch.float32, "3.9.0", False, "need --dtype bfloat16 or float16"),
        ((8, 9), torch.bfloat16, "3.9.0", False, "need compute capability 9.0, and this GPU has 8.9"),
    ],
)
def test_the_choice_names_its_kernels_and_its_reason(
    capability, dtype, triton_version, is_tuned, words, monkeypatch
):
    properties = SimpleNamespace(major=capability[0], minor=capability[1])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(triton, "__version__", triton_version)
    choice = choice_of_kernels(torch.device("cuda", 0), dtype)
    assert choice.is_tuned == is_tuned
    assert words in choice.description and f"Triton {triton_version})" in choice.description
    invariant = choice_of_kernels(torch.device("cuda", 0), dtype, is_invariant=True)
    assert invariant.is_tuned == is_tuned
    assert " in deterministic mode (" in invariant.description and "cuBLAS" not in invariant.description


def test_pip_may_choose_exactly_the_triton_releases_that_run_the_gluon_gemm():
    releases = [f"{major}.{minor}" for major in (2, 3, 4) for minor in range(20)]
    assert tuple(BOUNDS["triton"].filter(releases)) == TESTED_TRITON_RELEASES


def test_the_makefile_and_the_dockerfile_install_a_torch_within_the_bounds():
    (for_make,) = re.findall(r"CPU_TORCH \?= (\S+)", (ROOT / "Makefile").read_text())
    (for_docker,) = re.findall(r"ARG TORCH_VERSION=(\S+)", (ROOT / "deploy/Dockerfile").read_text())
    assert for_make in BOUNDS["torch"] and for_docker in BOUNDS["torch"]
    assert "99.0" not in BOUNDS["torch"] and "99.0" not in BOUNDS["transformers"]
