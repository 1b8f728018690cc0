"""One request inside an engine."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..common.messages import Sampling


@dataclass(eq=False, slots=True)
class Request:
    """Always `computed <= planned <= len(tokens) + unseen`. The scheduler works on the last difference."""

    request_id: str
    tokens: list[int]  # the prompt, then the output
    sampling: Sampling
    client: bytes = b""
    attempt: int = 0
    # Called after each of the request's steps, while it still holds its pages.
    on_progress: Callable[["Request"], None] | None = None
    # Called during a step, with the tokens and the leading blocks of layers for which there is KV by now.
    on_blocks: Callable[[int, int], None] | None = None

    prompt_length: int = field(init=False)
    max_length: int = field(init=False)
    computed: int = 0  # tokens whose KV is in the pages
    planned: int = 0  # the same, once the steps in flight have run
    unseen: int = 0  # tokens that steps in flight will sample; they exist only on the device
    steps_in_flight: int = 0
    row: int = -1  # of the device's tables, while the request runs
    pages: list[int] = field(default_factory=list)
    pages_in_table: int = 0  # leading pages that the row already lists
    page_hashes: list[bytes] = field(default_factory=list)
    published_pages: int = 0  # leading pages that the prefix cache has been offered
    cached_tokens: int | None = None  # of the prompt; None until the request is first admitted
    finished: bool = False

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + self.sampling.max_new_tokens
