"""How the attention ranks of a worker agree on the sizes of each step. `DpAttentionEngine` calls it.

Every MoE layer has collectives among all ranks, so all ranks must run every step, and each must know the
others' sizes first. Attention rank 0 coordinates three messages for each step:

1. A rank that has a batch sends its size to rank 0 in a `Proposal`.
2. On the step's first proposal, rank 0 sends a `Call` to all other ranks. A rank that has not proposed yet
   then proposes its next batch, or an idle step if it has none.
3. Once all have proposed, rank 0 sends `Agreed`, with all sizes, and the ranks launch the step.

No method waits. A rank proposes step N + 1 while step N runs, so the messages overlap with the computation.
While no rank has work nothing is sent, and the ranks sleep.
"""

from collections.abc import Callable

from msgspec import Struct

from ...common.distributed.ranks import Ranks
from ...common.net.reactor import Reactor
from ..scheduler.output import SchedulerOutput, StepSize

_TOPIC = b"sizes"


class Proposal(Struct, tag=True, array_like=True):
    """One attention rank's size for the next step."""

    rank: int
    size: StepSize


class Call(Struct, tag=True, array_like=True):
    """Another rank has a batch, so every rank must propose a size for the next step."""


class Agreed(Struct, tag=True, array_like=True):
    """The sizes of the next step, in the order of the attention ranks."""

    sizes: list[StepSize]


Message = Proposal | Call | Agreed


def size_of_step(step: SchedulerOutput) -> StepSize:
    """Returns what the other ranks must know about this rank's part of a step."""
    lengths = [len(span.tokens) for span in step.spans]
    num_speculative = len(step.speculation.slacks) if step.speculation else 0
    with_drafts = [length for length in lengths[:num_speculative] if length > 1]
    draft_passes = [sum(length > n for length in with_drafts) for n in range(1, max(with_drafts, default=1))]
    has_images = bool(step.images and step.images.spans)  # an image's tokens fit no decode graph
    has_prefill = has_images or max(lengths[num_speculative:], default=1) > 1
    return StepSize(sum(lengths), has_prefill, draft_passes, has_images)


class StepAgreement:
    """One attention rank's side of the agreement, which has one step open at a time.

    `send(rank, message)` must deliver the messages to that rank's `receive` in order.
    """

    def __init__(self, rank: int, size: int, send: Callable[[int, Message], None]) -> None:
        self._rank, self._size, self._send = rank, size, send
        self._has_proposed = False
        self._agreed: list[StepSize] | None = None
        # Rank 0 may call for the next step before this rank has taken the sizes of the present one.
        self._is_next_called = self._is_called = False
        self._proposals: dict[int, StepSize] = {}  # only on rank 0

    @property
    def is_called(self) -> bool:
        """Whether the other ranks wait for this rank's proposal."""
        return self._is_called and not self._has_proposed

    def propose(self, size: StepSize) -> None:
        """Offers this rank's size for the next step. It must have taken the previous step's sizes."""
        assert not self._has_proposed
        self._has_proposed = True
        self._deliver(0, Proposal(self._rank, size))

    def take_sizes(self) -> list[StepSize] | None:
        """Returns all ranks' sizes and closes the step, or returns None while a proposal is missing."""
        sizes, self._agreed = self._agreed, None
        if sizes is not None:
            self._has_proposed, self._is_called, self._is_next_called = False, self._is_next_called, False
        return sizes

    def receive(self, message: Message) -> None:
        match message:
            case Proposal(rank, size):
                self._collect(rank, size)
            case Call() if self._agreed is not None:
                self._is_next_called = True
            case Call():
                self._is_called = True
            case Agreed(sizes):
                self._agreed = sizes

    def _collect(self, proposer: int, size: StepSize) -> None:
        self._proposals[proposer] = size
        if len(self._proposals) == self._size:
            agreed = Agreed([self._proposals.pop(rank) for rank in range(self._size)])
            for rank in range(self._size):
                self._deliver(rank, agreed)
        elif len(self._proposals) == 1:
            for rank in range(self._size):
                if rank != proposer:
                    self._deliver(rank, Call())

    def _deliver(self, rank: int, message: Message) -> None:
        if rank == self._rank:
            self.receive(message)
        else:
            self._send(rank, message)


def join_agreement(worker: Ranks, attn_tp_size: int, reactor: Reactor) -> StepAgreement:
    """Returns the agreement of an attention rank's first process, on the link among all ranks of `worker`."""

    def send(attention_rank: int, message: Message) -> None:
        worker.send(_TOPIC, message, to=attention_rank * attn_tp_size)

    agreement = StepAgreement(worker.rank // attn_tp_size, worker.size // attn_tp_size, send)
    worker.listen(reactor, _TOPIC, Message, agreement.receive)
    return agreement
