"""Turns a model's tokenizer files into a transformers tokenizer, without running any of the model's code.

`load_tokenizer` and the engine's grammars both call `load_pretrained`, so they agree on every token id.

Moonshot publishes Kimi's tokenizer as a tiktoken file, and keeps the rest of its definition in remote code.
That rest is a regular expression and a number of reserved ids, which this module supplies. transformers alone
would either refuse the file, or convert it with Llama 3's regular expression and give other tokens.
"""

import base64
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

_KIMI_CLASS = "tokenization_kimi.TikTokenTokenizer"  # as `auto_map` in tokenizer_config.json names it
_KIMI_RESERVED_IDS = 256  # these follow the ordinary tokens, and only some of them have names
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}%s{_LOWER}%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_PATTERN = "|".join(
    (
        *(r"\p{Han}+", _WORD % ("*", "+"), _WORD % ("+", "*"), r"\p{N}{1,3}"),
        *(r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
    )
)


def load_pretrained(path: str) -> Any:
    """Returns the transformers tokenizer of a folder or a Hugging Face model name."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast
    from transformers.models.auto.tokenization_auto import get_tokenizer_config
    from transformers.utils.hub import cached_file

    def find(name: str) -> str | None:
        return cached_file(path, name, _raise_exceptions_for_missing_entries=False)

    config = get_tokenizer_config(path)
    is_kimi = _KIMI_CLASS in str(config.get("auto_map"))
    if not is_kimi or find("tokenizer.json") or not (ranks_file := find("tiktoken.model")):
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        # An older vision-language checkpoint keeps the template that shows images in a file of its processor.
        is_text_only = "processor_class" in config and "image" not in str(tokenizer.chat_template)
        if is_text_only and not find("chat_template.jinja") and (found := find("chat_template.json")):
            tokenizer.chat_template = json.loads(Path(found).read_bytes())["chat_template"]
        return tokenizer
    with tempfile.TemporaryDirectory() as folder:
        _convert_kimi(ranks_file, config.get("added_tokens_decoder", {})).save(f"{folder}/tokenizer.json")
        for name in ("tokenizer_config.json", "chat_template.jinja"):
            if found := find(name):
                shutil.copyfile(found, Path(folder, name))
        return PreTrainedTokenizerFast.from_pretrained(folder)


def _convert_kimi(ranks_file: str, named_tokens: dict[str, dict[str, Any]]) -> Tokenizer:
    """Converts Kimi's tiktoken file. `named_tokens` describes the reserved ids that have names, by id."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    try:
        lines = (line.split() for line in Path(ranks_file).read_bytes().splitlines() if line)
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError:
        raise ValueError("each line of tiktoken.model must hold a token in base64 and its rank") from None
    converter: Any = TikTokenConverter(ranks_file, _KIMI_PATTERN)  # type: ignore[no-untyped-call]
    converter.load_tiktoken_bpe = lambda _: ranks  # its own reader needs the tiktoken package
    tokenizer: Tokenizer = converter.converted()
    reserved = range(len(ranks), len(ranks) + _KIMI_RESERVED_IDS)
    entries = (named_tokens.get(str(n), {"content": f"<|reserved_token_{n}|>"}) for n in reserved)
    tokenizer.add_tokens(
        [AddedToken(each["content"], special=each.get("special", True), normalized=False) for each in entries]
    )
    return tokenizer
