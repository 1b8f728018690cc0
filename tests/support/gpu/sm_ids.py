"""Finds the SMs on which a CUDA stream's kernels run."""

import torch
import triton
import triton.language as tl


@triton.jit
def _record_sm_id(ids_ptr):
    program = tl.program_id(0)
    own = tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r,r", [program], tl.int32, is_pure=False, pack=1)
    tl.store(ids_ptr + program, own)


def sms_used(stream, in_graph):
    with torch.cuda.stream(stream):
        ids = torch.empty(2**16, dtype=torch.int32, device="cuda")
        _record_sm_id[(len(ids),)](ids)
        if in_graph:
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            _record_sm_id[(len(ids),)](ids)
            graph.capture_end()
            ids.fill_(-1)
            graph.replay()
        return set(ids.tolist())
