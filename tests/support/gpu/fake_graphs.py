"""Stands in for CUDA graphs on the CPU, by recording torch's operations and running them again.

As in a real graph, a replay runs no Python code of the model, and reads and writes the captured tensors.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class FakeGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self._operations.append((operation, args, kwargs or {}, result))
        return result

    def capture_begin(self, *_, **__):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def replay(self):
        for operation, args, kwargs, captured in self._operations:
            results = operation(*args, **kwargs)
            for target, result in zip(tree_leaves(captured), tree_leaves(results), strict=True):
                if torch.is_tensor(target) and target.data_ptr() != result.data_ptr():
                    target.copy_(result)


def use_fake_graphs(monkeypatch):
    """Lets `CudaGraphs` capture a function of CPU tensors that decides nothing on the host."""
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
