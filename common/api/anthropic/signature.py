"""Writes and reads the `signature` of a thinking block, for `output_blocks.py` and `input_blocks.py`.

Clients send back only thinking blocks that have a signature. Ours proves nothing and is never verified, since
a client may put any text into a prompt anyway. With `display: "omitted"` it carries the reasoning,
unencrypted, so that the model sees that reasoning again in the next turn.
"""

import base64
import hashlib

_CARRIES_REASONING = "twostroke.reasoning."


def sign(reasoning: str, *, is_omitted: bool) -> str:
    """Returns the signature of a block: the encoded reasoning if the block omits it, and else a digest."""
    if is_omitted:
        return _CARRIES_REASONING + base64.b64encode(reasoning.encode()).decode()
    return base64.b64encode(hashlib.sha256(reasoning.encode()).digest()).decode()


def reasoning_in(signature: str) -> str:
    """Returns the reasoning that a signature carries. Any other signature, such as Anthropic's, has none."""
    if not signature.startswith(_CARRIES_REASONING):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_CARRIES_REASONING)).decode()
    except ValueError:
        return ""
