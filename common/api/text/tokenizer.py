"""A model's tokenizer and chat template, loaded through transformers without torch."""

import functools
import hashlib
import inspect
import json
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
from jinja2 import TemplateSyntaxError
from tokenizers import models

from ...errors import SetupError
from ..errors import ApiError
from .long_text import MAX_WHOLE_BYTES, encode_in_windows
from .template_budget import template_cpu_budget
from .token_ids import shared_token_id
from .tokenizer_path import refuse_absent_folder, unloadable

_JSON_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
)

# A byte-level vocabulary writes printable bytes as themselves, and the others as letters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class TokenLabel(NamedTuple):
    """How logprobs name a token. One that holds part of a character is spelt as OpenAI spells it."""

    text: str
    data: bytes

    @classmethod
    def of(cls, data: bytes) -> Self:
        try:
            return cls(data.decode(), data)
        except UnicodeDecodeError:
            return cls("bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data)


class _Snapshot(msgspec.Struct):
    """A loaded tokenizer, after transformers has applied the other files of its folder to it."""

    tokenizer_json: str
    split_special_tokens: bool
    special_tokens: dict[str, str]  # variables of the chat template, such as `bos_token`
    chat_template: str | dict[str, str] | None


def keep_torch_out() -> None:
    """Makes torch look uninstalled to this process. Call it before anything imports transformers.

    transformers imports torch even for a tokenizer, which costs seconds and hundreds of megabytes.
    """
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would announce that torch is missing


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, pretrained: Any, backend: Any = None) -> None:
        """With a `backend` of the tokenizers library, `pretrained` only renders chat templates."""
        self._pretrained = pretrained
        self._fast = backend or pretrained.backend_tokenizer
        self._fast.no_truncation()
        self._fast.no_padding()
        self._added = self._fast.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, entry in self._added.items() if entry.special)
        self.added_tokens: dict[str, int] = {entry.content: token for token, entry in self._added.items()}
        self.token_label = functools.cache(self._token_label)
        self.token_bytes = functools.cache(self._token_bytes)
        self.fallback_byte = functools.cache(self._fallback_byte)
        decoder = json.loads(self._fast.decoder.__getstate__()) if self._fast.decoder else {}
        self.is_byte_level = any(
            step.get("type") == "ByteLevel" for step in decoder.get("decoders", [decoder])
        )
        self.longest_token_chars = max(map(len, self._fast.get_vocab()))
        # Added tokens are left out: some checkpoints add a padding token that has no embedding.
        self.vocab_size: int = self._fast.get_vocab_size(with_added_tokens=False)
        if isinstance(pretrained.chat_template, str):  # an editor's byte order mark would begin every prompt
            pretrained.chat_template = pretrained.chat_template.removeprefix("\ufeff")

    def encode(self, text: str, *, add_special_tokens: bool = True, enough: int | None = None) -> list[int]:
        """The result may be only the first tokens of the text, if those are at least `enough`."""
        # A Unigram model's choice of tokens can depend on the whole text, so only BPE is cut into windows.
        if len(text.encode()) > MAX_WHOLE_BYTES and isinstance(self._fast.model, models.BPE):
            return encode_in_windows(self._fast, text, add_special_tokens=add_special_tokens, enough=enough)
        # Unlike `encode`, the batch call releases the GIL and computes no offsets.
        ids: list[int] = self._fast.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return list(map(shared_token_id, ids))

    def decode(self, tokens: list[int]) -> str:
        """With the text of special tokens."""
        text: str = self._fast.decode(tokens, skip_special_tokens=False)
        return text

    def knows(self, token: int) -> bool:
        """False for the ids with which a model pads its vocabulary."""
        return self._fast.id_to_token(token) is not None

    def _token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token of a byte-level vocabulary stands for."""
        piece: str = self._fast.id_to_token(token) or ""
        if _BYTE_OF_LETTER.keys() >= set(piece):
            return bytes(map(_BYTE_OF_LETTER.__getitem__, piece))
        return piece.encode()

    def _fallback_byte(self, token: int) -> bytes | None:
        """Returns the byte that a token such as `<0xF0>` stands for, or None for any other token."""
        piece: str = self._fast.id_to_token(token) or ""
        match = re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", piece)
        return bytes.fromhex(match[1]) if match and self.decode([token]) != piece else None

    def _token_label(self, token: int) -> TokenLabel:
        if token in self._added:
            return TokenLabel.of(self._added[token].content.encode())
        piece = self._fast.id_to_token(token)
        if piece is None:
            return TokenLabel(f"token_id:{token}", b"")
        if data := self.token_bytes(token) if self.is_byte_level else self.fallback_byte(token):
            return TokenLabel.of(data)
        alone = self.decode([token])
        # Some tokenizers drop the space at the start of a text, so the token is read after another.
        return TokenLabel.of(self.decode([token, token])[len(alone) :].encode())

    @functools.cached_property
    def snapshot(self) -> bytes:
        """Everything that `restore_tokenizer` needs to make an equal tokenizer, as JSON. Blocks."""
        parts = _Snapshot(
            self._fast.to_str(),
            self._fast.encode_special_tokens,
            self._pretrained.special_tokens_map,
            self._pretrained.chat_template,
        )
        return msgspec.json.encode(parts, order="deterministic")

    @functools.cached_property
    def digest(self) -> str:
        """Equal for copies, wherever they were loaded from. Blocks."""
        return hashlib.sha256(self.snapshot).hexdigest()

    @functools.cached_property
    def template_text(self) -> str:
        """Of all its chat templates, if it has several."""
        templates = self._pretrained.chat_template or ""
        return templates if isinstance(templates, str) else "\n".join(templates.values())

    @functools.cached_property
    def reserved_variables(self) -> frozenset[str]:
        """Names that would steer transformers instead of reaching the template."""
        steering = inspect.signature(self._pretrained.apply_chat_template).parameters.keys()
        return frozenset(steering - {"documents"}) | {"self", "messages", "conversations"}

    def render_chat(
        self,
        messages: list[dict[str, Any]],
        *,
        template: str | None = None,
        tools: list[dict[str, Any]] | None = None,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt that asks for the assistant's next words, with its special tokens already in it."""
        if not (template or self._pretrained.chat_template):
            advice = "use /v1/completions, or start the workers with --chat-template"
            raise ApiError(400, f"this model has no chat template; {advice}", "messages")
        try:
            with template_cpu_budget(len(messages)):
                text = self._pretrained.apply_chat_template(
                    messages,
                    tools=tools,
                    chat_template=template,
                    tokenize=False,
                    add_generation_prompt=not continue_final_message,
                    continue_final_message=continue_final_message,
                    **variables or {},
                )
            return str(text)
        except ApiError:
            raise
        except TemplateSyntaxError as error:
            cause = f"this model's chat template is broken at its line {error.lineno}: {error.message}"
            raise ApiError(400, f"{cause}; repair it, or use /v1/completions", "messages") from None
        except Exception as error:  # a template is a program, and may raise anything
            raise ApiError(400, f"the chat template refused the messages: {error}", "messages") from None


def load_tokenizer(path: str) -> Tokenizer:
    """Loads from a folder or a Hugging Face model name. Blocks, for seconds."""
    from transformers import AutoTokenizer, __version__

    if tuple(map(int, __version__.split(".")[:2])) < (5, 22):  # they drop the spaces of some tokenizers
        raise SetupError(f"transformers {__version__} misreads some tokenizers; install 5.22 or later")
    refuse_absent_folder(path)
    failure = functools.partial(unloadable, path)
    try:
        pretrained: Any = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # the hub, JSON and the tokenizers library each raise their own kinds
        if os.path.isdir(path) and not os.path.exists(os.path.join(path, "tokenizer.json")):
            raise failure("it has no tokenizer.json") from None
        cause = _unreadable_file(Path(path)) or str(error).strip().partition("\n")[0]
        raise failure(cause or type(error).__name__) from None
    if not hasattr(pretrained, "backend_tokenizer"):
        raise failure("it has no tokenizer.json")
    # Given a config alone, transformers makes up a tokenizer that has nothing but special tokens.
    if set(pretrained.get_vocab()) <= set(pretrained.get_added_vocab()):
        raise failure("it has no tokenizer files")
    return Tokenizer(pretrained)


def restore_tokenizer(snapshot: bytes, digest: str) -> Tokenizer:
    """Rebuilds a worker's tokenizer from its `snapshot`, and reads no file. Blocks."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    if hashlib.sha256(snapshot).hexdigest() != digest:
        raise SetupError("its /tokenizer does not match the digest in its /server_info")
    try:
        parts = msgspec.json.decode(snapshot, type=_Snapshot)
        backend = tokenizers.Tokenizer.from_str(parts.tokenizer_json)
        backend.encode_special_tokens = parts.split_special_tokens
        # transformers adjusts a backend that it is given, so it gets an empty one.
        empty = tokenizers.Tokenizer(tokenizers.models.BPE())
        renderer_class: Any = PreTrainedTokenizerFast
        renderer = renderer_class(tokenizer_object=empty, **parts.special_tokens)
        renderer.chat_template = parts.chat_template
        return Tokenizer(renderer, backend)
    except Exception as error:  # the tokenizers library raises plain exceptions
        advice = "install the worker's versions of transformers and tokenizers on the router"
        raise SetupError(f"the router cannot load its tokenizer ({error}); {advice}") from None


def _unreadable_file(folder: Path) -> str | None:
    """Says which file is at fault, which transformers' errors do not."""
    for name in (*_JSON_FILES, "chat_template.jinja"):
        if not os.path.isfile(folder / name):
            continue
        try:
            text = (folder / name).read_text(encoding="utf-8")
            if text.startswith("version https://git-lfs"):
                return f"{name} is a Git LFS pointer; run `git lfs pull` in that folder"
            if name in _JSON_FILES:
                if text.startswith("\ufeff"):
                    return f"{name} begins with a byte order mark; save it as plain UTF-8"
                json.loads(text)
        except (OSError, ValueError) as error:
            return f"cannot read {name}: {error}"
    return None
