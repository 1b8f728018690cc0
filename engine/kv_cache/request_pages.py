"""The KV pages of one request, which `Request.kv` holds. Only the code in this package writes them."""

from dataclasses import dataclass, field

NO_PAGE = -1  # in a page table, where a group has no page because it is outside the sliding window


@dataclass(slots=True)
class RecurrentState:
    """The state of a request's recurrent layers, and its checkpoints. All positions here count tokens."""

    num_tokens: int  # the tokens that the state has consumed, once the steps in flight have run
    pages: list[int]  # group after group; empty while a sample that has forked waits for a row
    # A checkpoint or a forked prompt's state, which the request's first step copies into `pages`.
    source: list[int] = field(default_factory=list)
    # The other fields are positions of checkpoints. `checkpoints.py` explains the kinds.
    last_checkpoint: int = 0  # the latest checkpoint that the request has resumed from or scheduled
    planned: list[int] = field(default_factory=list)  # checkpoints that its prefill has yet to save, in order
    kept: list[int] = field(default_factory=list)  # checkpoints that it resumed from, or will not replace
    rolling: list[int] = field(default_factory=list)  # checkpoints that it will replace, oldest first


@dataclass(slots=True)
class RequestPages:
    """A request's page table, and how much of it has been allocated, sent to the device and cached."""

    # A position counts pages, not tokens. The page of KV cache group `group` at `position` is
    # at index `position * num_groups + group`.
    page_table: list[int] = field(default_factory=list)
    # The hashes of the leading full pages, computed on demand. The draft model's copy of a request is created
    # with this same list, so that each page is hashed once.
    page_hashes: list[bytes] = field(default_factory=list)
    num_allocated_tokens: int = 0  # the tokens that the allocated pages have room for
    num_pages_out_of_window: tuple[int, ...] = ()  # for each group, the leading positions without a page
    num_cached_pages: int = 0  # the leading positions whose pages have been offered to the prefix cache
    borrows_last_page: bool = False  # the prompt's last page is another sample's, and is copied before use
    num_tokens_in_page_table: int = 0  # the tokens that the device's copy of the table has room for
    is_detached: bool = False  # a hand-off owns the pages, so ending the request does not free them
    state: RecurrentState | None = None  # set while it holds pages, if the model has recurrent layers
    # With recurrent layers, the longest prefix whose KV a lookup has found, with or without a checkpoint.
    num_shared_pages: int = 0

    def pages(self, start: int = 0, stop: int | None = None) -> list[int]:
        """Returns the pages in a slice of the page table."""
        return [page for page in self.page_table[start:stop] if page != NO_PAGE]

    def state_pages(self) -> list[int]:
        """Returns the pages of recurrent state to which the request holds a reference."""
        return self.state.pages + self.state.source if self.state else []
