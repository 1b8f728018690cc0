"""Profiles one of two NCCL ranks on one GPU, with two-batch overlap. Each rank is a process of this script.

Usage: python -m support.gpu.overlap_profile MODEL FOLDER RANK

It writes Chrome traces of a prefill step and of a decode step to FOLDER.
"""

import sys
from types import SimpleNamespace

import torch
from torch import distributed
from torch.profiler import ProfilerActivity, profile

from twostroke.engine.distributed.collectives import Collectives, _nccl_group

from ..harness.attention_ranks import ALWAYS_OVERLAP, AttentionRank, rank_config
from ..models.tiny_models import random_prompts

PROMPTS = [random_prompts(30, 21, 9, 12), random_prompts(17, 40, seed=1)]
STEPS = {"prefill": slice(0, -1), "decode": slice(-1, None)}


def main(model, folder, index):
    device, place = torch.device("cuda:0"), SimpleNamespace(rank=index, size=2, host="127.0.0.1")
    torch.cuda.set_device(device)
    world = _nccl_group(place, distributed.FileStore(f"{folder}/store", 2), device, shares_gpu=True)
    rank = AttentionRank(rank_config(model, index, 2, 2, "cuda:0"), Collectives(world), Collectives())
    rank.runner.overlap_rule = ALWAYS_OVERLAP
    for name, part in STEPS.items():
        rank.step(PROMPTS, part)  # compiles the kernels
        with profile(activities=[ProfilerActivity.CUDA]) as recorded:
            rank.step(PROMPTS, part)
            torch.cuda.synchronize()
        recorded.export_chrome_trace(f"{folder}/{name}-{index}.json")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
