"""Routers, workers and stored pages name a prefix by these hashes, so they must equal release 0.1.0's."""

import json
from pathlib import Path

import pytest

from twostroke.common.page_hashes import chain_seed, extend_page_hashes, page_keys, page_name, prompt_hash

RECORDED = Path(__file__).parent / "recorded" / "page_hashes.json"
TOKENS = [40_503 * index % 151_936 for index in range(50)]
CASES = {
    "plain": {},
    "salted": {"cache_salt": "tenant é"},
    "salted with an adapter": {"cache_salt": "tenant", "adapter": "0123456789abcdef" * 2},
}


def hashes_of(case):
    seed, hashes = chain_seed(**CASES[case]), []
    extend_page_hashes(hashes, TOKENS, 16, 3, seed)
    return {
        "seed": seed.hex(),
        "pages": [each.hex() for each in hashes],
        "first page of layer group 1": page_name(hashes[0], 1).hex(),
        "keys for cache-aware routing": page_keys(hashes).hex(),
        "prompt hash of a hand-off": prompt_hash(TOKENS, seed),
    }


@pytest.mark.parametrize("case", CASES)
def test_the_hashes_equal_those_of_the_release(case):
    assert hashes_of(case) == json.loads(RECORDED.read_text())[case]


if __name__ == "__main__":
    RECORDED.write_text(json.dumps({case: hashes_of(case) for case in CASES}, indent=1) + "\n")
