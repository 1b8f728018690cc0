"""The point-to-point transfers of pipeline parallelism, which `ModelRunner` makes around a forward pass."""

from typing import Any

from torch import Tensor

from ...common.distributed.ranks import RankPosition


class Pipeline:
    """Connects one rank to the ranks that have the same tensor-parallel rank in the other stages.

    Hidden states go to the next stage. Sampled tokens come back from the last stage only for a step that
    reads one, so a prefill step can enter the first stage while the previous step is still in a later one.
    """

    def __init__(self, place: RankPosition, group: Any) -> None:
        """`group` is the process group of all of the worker's ranks."""
        self.is_first, self.is_last = place.stage == 0, place.stage == place.stages - 1
        self._stage = place.stage
        self._ranks = [place._replace(stage=stage).worker_rank for stage in range(place.stages)]
        self._group = group

    def broadcast_from_last_stage(self, tensor: Tensor) -> None:
        """Overwrites the tensor in every stage with that of the last stage."""
        if self.is_last:
            for rank in self._ranks[:-1]:
                self._group.send([tensor], rank, 0).wait()
        else:
            self._group.recv([tensor], self._ranks[-1], 0).wait()

    def recv_hidden_states(self, into: Tensor) -> Tensor:
        self._group.recv([into], self._ranks[self._stage - 1], 0).wait()
        return into

    def send_hidden_states(self, states: Tensor) -> None:
        self._group.send([states], self._ranks[self._stage + 1], 0).wait()
