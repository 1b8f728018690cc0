"""All attention ranks replay the same CUDA graph, as NCCL requires of the collectives inside it."""

import torch

from support.gpu.fake_graphs import use_fake_graphs
from twostroke.engine.data_parallel.agreement import size_of_step
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.runner.cuda_graphs import CudaGraphs, graph_shapes
from twostroke.engine.runner.input_batch import HostBatch
from twostroke.engine.scheduler.output import SchedulerOutput, Speculation, TokenSpan


def test_ranks_with_unequal_batches_and_drafts_replay_the_same_graph(monkeypatch):
    use_fake_graphs(monkeypatch)
    kernels = TorchKernels()
    shapes = [each for each in graph_shapes(kernels, 16, 16, max_drafts=3) if not each.has_prefill]
    graphs = CudaGraphs(shapes, torch.zeros(17, 4, dtype=torch.int32), 16, has_logits=True)

    def forward(batch, *_):
        return torch.tensor([[len(batch.tokens), batch.sequences.max_decode_len]])

    graphs.capture(forward, ())

    def graph_of_each_rank(*span_lengths):
        steps = [
            SchedulerOutput(
                [TokenSpan(row, 5, [-1, -2, -3, -4][:length], None) for row, length in enumerate(lengths)],
                speculation=Speculation(3, [0] * len(lengths)),
            )
            for lengths in span_lengths
        ]
        for step in steps:
            step.rank_sizes = [size_of_step(each) for each in steps]
        hosts = [HostBatch.of(step, kernels) for step in steps]
        return [graphs.replay(host, host.tokens[:0], lambda _: None).hidden[0].tolist() for host in hosts]

    assert graph_of_each_rank([1], [1] * 9) == [[16, 1]] * 2
    assert graph_of_each_rank([1], [4, 2], [1] * 3) == [[8, 4]] * 3
    assert graph_of_each_rank([2], [1] * 9) == [[16, 4]] * 2
