"""Reads the token ids that the engine needs from a tokenizer: its EOS token, and its vocabulary.

It uses the `tokenizers` library, because `AutoTokenizer` would import much of transformers' model code. A
missing or damaged file counts as empty here. The API server loads the same files, and refuses to start.
"""

from pathlib import Path

import msgspec
from msgspec import Struct
from tokenizers import Tokenizer, models

from .hub import tokenizer_folder

_CONFIG, _SPECIAL_TOKENS, _TOKENIZER = "tokenizer_config.json", "special_tokens_map.json", "tokenizer.json"


class _AddedToken(Struct):
    content: str


class _TokenizerConfig(Struct):
    """The fields of transformers' tokenizer files that name the EOS token, which tokenizer.json does not."""

    eos_token: str | _AddedToken | None = None
    added_tokens_decoder: dict[int, _AddedToken] = {}


def tokenizer_eos(name: str, vocab_size: int) -> set[int]:
    """Returns the id of the tokenizer's EOS token, or nothing if it has none that the model can produce."""
    folder = tokenizer_folder(name, [_CONFIG, _SPECIAL_TOKENS, _TOKENIZER])
    config = _read_config(folder / _CONFIG)
    # As in transformers, the legacy file counts only beside a config that lists no added tokens.
    legacy = None if config.added_tokens_decoder else _read_config(folder / _SPECIAL_TOKENS).eos_token
    if not (eos := legacy or config.eos_token):
        return set()
    text = eos if isinstance(eos, str) else eos.content
    if (token := _load_tokenizer(folder).token_to_id(text)) is None:
        token = {added.content: token for token, added in config.added_tokens_decoder.items()}.get(text)
    return {token} if token is not None and 0 <= token < vocab_size else set()


def plain_vocabulary(name: str) -> dict[str, int]:
    """Returns the id of each token except the added ones, in the order of the ids."""
    tokenizer = _load_tokenizer(tokenizer_folder(name, [_TOKENIZER]))
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    vocabulary = sorted(tokenizer.get_vocab(with_added_tokens=False).items(), key=lambda item: item[1])
    return {text: token for text, token in vocabulary if text not in added}


def _load_tokenizer(folder: Path) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(folder / _TOKENIZER))
    except Exception:  # the library raises no more specific type
        return Tokenizer(models.BPE())


def _read_config(path: Path) -> _TokenizerConfig:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_TokenizerConfig)
    except (OSError, ValueError, msgspec.DecodeError):
        return _TokenizerConfig()
