"""What a step has found beyond its plain draws, while that is on its way to the host."""

from collections import defaultdict
from dataclasses import dataclass, field

from torch import Tensor

from .logprobs import Scores
from .plan import Detail


@dataclass
class Findings:
    """Each entry has the rows that it is for: one for each item, in the items' order."""

    tokens: list[tuple[list[int], Tensor]] = field(default_factory=list)
    scores: list[tuple[list[int], Scores]] = field(default_factory=list)
    prompt_scores: list[tuple[list[int], Scores]] = field(default_factory=list)
    embeddings: list[tuple[list[int], Tensor]] = field(default_factory=list)

    def read(self) -> dict[int, Detail]:
        """Only once the step has ended."""
        details: dict[int, Detail] = defaultdict(Detail)
        for rows, tokens in self.tokens:
            for row, token in zip(rows, tokens.tolist(), strict=True):
                details[row].tokens.append(token)
        for rows, scores in self.scores:
            for row, logprobs in zip(rows, scores.read(), strict=True):
                details[row].logprobs.append(logprobs)
        for rows, scores in self.prompt_scores:
            for row, logprobs in zip(rows, scores.read(), strict=True):
                details[row].prompt_logprobs.append(logprobs)
        for rows, embeddings in self.embeddings:
            for row, embedding in zip(rows, embeddings.tolist(), strict=True):
                details[row].embedding = embedding
        return details
