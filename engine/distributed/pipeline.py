"""What passes between the pipeline stages of a worker. Each rank deals with the same rank of other stages."""

from typing import Any

from torch import Tensor

from ...common.distributed.ranks import Place


class Pipeline:
    """Hidden states go forward, and sampled tokens come back only for a step that reads one.

    So a step of prompts enters the first stage while the step before it is still in a later one.
    """

    def __init__(self, place: Place, group: Any) -> None:
        """`group` is the process group of all of the worker's ranks."""
        self.is_first, self.is_last = place.stage == 0, place.stage == place.stages - 1
        self._stage = place.stage
        self._ranks = [place._replace(stage=stage).worker_rank for stage in range(place.stages)]
        self._group = group

    def broadcast_tokens(self, last_sampled: Tensor) -> None:
        """Those of the last stage replace every other's."""
        if self.is_last:
            for rank in self._ranks[:-1]:
                self._send(last_sampled, rank)
        else:
            self._receive(last_sampled, self._ranks[-1])

    def recv_hidden_states(self, into: Tensor) -> Tensor:
        self._receive(into, self._ranks[self._stage - 1])
        return into

    def send_hidden_states(self, states: Tensor) -> None:
        self._send(states, self._ranks[self._stage + 1])

    def _send(self, tensor: Tensor, rank: int) -> None:
        self._group.send([tensor], rank, 0).wait()

    def _receive(self, into: Tensor, rank: int) -> None:
        self._group.recv([into], rank, 0).wait()
