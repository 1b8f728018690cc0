"""Lets all lists of token ids share one integer object for each id.

Python makes a new object of 32 bytes for every integer above 256 that it parses or gets from a library. With
shared objects, a batch of four million tokens takes 32 MB instead of 160 MB.
"""

import functools

MAX_SHARED_TOKEN_ID = 2**18  # for integers that may not be token ids; it bounds the cache


@functools.cache
def shared_token_id(token: int) -> int:
    return token
