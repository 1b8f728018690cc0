"""Where a rank stands among the pipeline stages of its worker."""

from typing import NamedTuple


class Place(NamedTuple):
    """Stages take the layers in order, and the ranks of each divide its matrices and heads.

    A worker's ranks count from the last stage back. So rank 0, which schedules, also has the logits, and a
    step that has ended there has passed every stage.
    """

    stage: int = 0
    stages: int = 1
    rank: int = 0  # within the stage
    ranks: int = 1

    @classmethod
    def of(cls, worker_rank: int, worker_ranks: int, stages: int) -> "Place":
        ranks = worker_ranks // stages
        return cls(stages - 1 - worker_rank // ranks, stages, worker_rank % ranks, ranks)

    @property
    def worker_rank(self) -> int:
        return (self.stages - 1 - self.stage) * self.ranks + self.rank
