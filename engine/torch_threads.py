"""How many threads torch gives the operations of one thread."""

import torch


def use_threads(count: int) -> None:
    torch.get_num_threads()  # or this thread's first operation would take the count that any thread set last
    torch.set_num_threads(count)
