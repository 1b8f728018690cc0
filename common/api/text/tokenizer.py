"""Loads a model's tokenizer and chat template through transformers, without importing torch.

A worker's API process loads the tokenizer from the model's files. A router rebuilds it from the `snapshot`
that a worker serves at `/tokenizer`, so it needs no model files and always agrees with its workers.
"""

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
from .long_text import MAX_WHOLE_BYTES, encode_in_windows, special_tokens_around
from .template_budget import template_cpu_budget
from .token_ids import shared_token_id
from .tokenizer_files import load_pretrained
from .tokenizer_path import refuse_absent_folder, tokenizer_load_error

_JSON_FILES = ("tokenizer", "tokenizer_config", "special_tokens_map", "added_tokens", "config")

# A byte-level vocabulary writes printable bytes as themselves, and the others as letters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class TokenLabel(NamedTuple):
    """A token's text and bytes in a logprobs entry. A partial character is written as OpenAI writes it."""

    text: str
    data: bytes

    @classmethod
    def of(cls, data: bytes) -> Self:
        try:
            return cls(data.decode(), data)
        except UnicodeDecodeError:
            return cls("bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data)


class _Snapshot(msgspec.Struct):
    """A serialised tokenizer, as it is after transformers has applied the model's other files to it."""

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
    """Encodes and decodes text, and renders chat templates. It is safe to use from several threads."""

    def __init__(self, pretrained: Any, backend: Any = None) -> None:
        """Wraps the transformers tokenizer `pretrained`.

        If `backend`, a `tokenizers.Tokenizer`, is given, then `pretrained` only renders chat templates.
        """
        self._pretrained = pretrained
        self._backend = backend or pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, entry in self._added.items() if entry.special)
        self.added_tokens: dict[str, int] = {entry.content: token for token, entry in self._added.items()}
        self.token_label = functools.cache(self._token_label)
        self.token_bytes = functools.cache(self._token_bytes)
        self.fallback_byte = functools.cache(self._fallback_byte)
        decoder = json.loads(self._backend.decoder.__getstate__()) if self._backend.decoder else {}
        self.is_byte_level = "ByteLevel" in (step.get("type") for step in decoder.get("decoders", [decoder]))
        self.longest_token_chars = max(map(len, self._backend.get_vocab()))
        # Added tokens are left out: some checkpoints add a padding token that has no embedding.
        self.vocab_size: int = self._backend.get_vocab_size(with_added_tokens=False)
        if isinstance(pretrained.chat_template, str):  # an editor's byte order mark would begin every prompt
            pretrained.chat_template = pretrained.chat_template.removeprefix("\ufeff")

    def encode(self, text: str, *, add_special_tokens: bool = True, enough: int | None = None) -> list[int]:
        """Returns the text's tokens. It may stop early once it has `enough`, to reject a prompt cheaply."""
        # A Unigram model's choice of tokens can depend on the whole text, so only BPE is cut into windows.
        if len(text.encode()) > MAX_WHOLE_BYTES and isinstance(self._backend.model, models.BPE):
            return encode_in_windows(
                self._backend, text, add_special_tokens=add_special_tokens, enough=enough
            )
        # Unlike `encode`, the batch call releases the GIL and computes no offsets.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(map(shared_token_id, encoding.ids))

    @functools.cached_property
    def added_around_text(self) -> tuple[list[int], list[int]]:
        """The special tokens that `add_special_tokens` puts before a text, and those that it puts after."""
        return special_tokens_around(self._backend)

    def decode(self, tokens: list[int]) -> str:
        """Returns the text of the tokens, special tokens included."""
        return str(self._backend.decode(tokens, skip_special_tokens=False))

    def vocabulary_entry(self, token: int) -> str:
        """Returns a token as the vocabulary spells it, such as `Ġthe`."""
        return str(self._backend.id_to_token(token))

    def has_token(self, token: int) -> bool:
        """Returns False for an id with no token, such as those that pad a model's embedding matrix."""
        return self._backend.id_to_token(token) is not None

    def _token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token of a byte-level vocabulary stands for."""
        piece: str = self._backend.id_to_token(token) or ""
        if _BYTE_OF_LETTER.keys() >= set(piece):
            return bytes(map(_BYTE_OF_LETTER.__getitem__, piece))
        return piece.encode()

    def _fallback_byte(self, token: int) -> bytes | None:
        """Returns the byte that a token such as `<0xF0>` stands for, or None for any other token."""
        piece: str = self._backend.id_to_token(token) or ""
        match = re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", piece)
        return bytes.fromhex(match[1]) if match and self.decode([token]) != piece else None

    def _token_label(self, token: int) -> TokenLabel:
        if token in self._added:
            return TokenLabel.of(self._added[token].content.encode())
        piece = self._backend.id_to_token(token)
        if piece is None:
            return TokenLabel(f"token_id:{token}", b"")
        if data := self.token_bytes(token) if self.is_byte_level else self.fallback_byte(token):
            return TokenLabel.of(data)
        alone = self.decode([token])
        # Some tokenizers drop the space at the start of a text, so the token is read after another.
        return TokenLabel.of(self.decode([token, token])[len(alone) :].encode())

    @functools.cached_property
    def snapshot(self) -> bytes:
        """The JSON from which `restore_tokenizer` rebuilds this tokenizer. The first access is slow."""
        parts = _Snapshot(
            self._backend.to_str(),
            self._backend.encode_special_tokens,
            self._pretrained.special_tokens_map,
            self._pretrained.chat_template,
        )
        return msgspec.json.encode(parts, order="deterministic")

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the snapshot, which is equal for equal tokenizers wherever they were loaded from."""
        return hashlib.sha256(self.snapshot).hexdigest()

    @functools.cached_property
    def template_text(self) -> str:
        """The source of the chat template, or of all of them if there are several, for format detection."""
        templates = self._pretrained.chat_template or ""
        return templates if isinstance(templates, str) else "\n".join(templates.values())

    @functools.cached_property
    def reserved_variables(self) -> frozenset[str]:
        """The names that `chat_template_kwargs` may not use, since transformers takes them as options."""
        parameters = inspect.signature(self._pretrained.apply_chat_template).parameters.keys()
        return frozenset(parameters - {"documents"}) | {"self", "messages", "conversations"}

    def render_chat(
        self,
        messages: list[dict[str, Any]],
        *,
        template: str | None = None,
        tools: list[dict[str, Any]] | None = None,
        continue_final_message: bool = False,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Applies the chat template. The prompt has its special tokens, so encoding must add none."""
        if not (template or self._pretrained.chat_template):
            advice = "use /v1/completions, or start the workers with --chat-template"
            raise ApiError(400, f"this model has no chat template; {advice}", "messages")
        try:
            with template_cpu_budget(
                len(messages), sum(len(each.get("tool_calls", ())) for each in messages)
            ):
                text = self._pretrained.apply_chat_template(
                    messages,
                    tools=tools,
                    chat_template=template,
                    tokenize=False,
                    add_generation_prompt=add_generation_prompt and not continue_final_message,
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
    """Loads a tokenizer from a folder or a Hugging Face model name. It blocks for seconds."""
    from transformers import __version__

    if tuple(map(int, __version__.split(".")[:2])) < (5, 22):  # they drop the spaces of some tokenizers
        raise SetupError(f"transformers {__version__} misreads some tokenizers; install 5.22 or later")
    refuse_absent_folder(path)
    failure = functools.partial(tokenizer_load_error, path)
    try:
        pretrained = load_pretrained(path)
    except Exception as error:  # the hub, JSON and the tokenizers library each raise their own kinds
        cause = _unreadable_file(Path(path)) or str(error).strip().partition("\n")[0]
        if os.path.isdir(path) and not os.path.exists(os.path.join(path, "tokenizer.json")):
            if not os.path.exists(os.path.join(path, "tiktoken.model")):
                raise failure("it has no tokenizer.json") from None
            cause += "; give --tokenizer-path a copy of this tokenizer that has a tokenizer.json"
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
    """Returns which tokenizer file is damaged and how, which transformers' errors do not say."""
    for name in (*(f"{stem}.json" for stem in _JSON_FILES), "chat_template.jinja", "tiktoken.model"):
        if not os.path.isfile(folder / name):
            continue
        try:
            text = (folder / name).read_text(encoding="utf-8")
            if text.startswith("version https://git-lfs"):
                return f"{name} is a Git LFS pointer; run `git lfs pull` in that folder"
            if name.endswith(".json"):
                if text.startswith("\ufeff"):
                    return f"{name} begins with a byte order mark; save it as plain UTF-8"
                json.loads(text)
        except (OSError, ValueError) as error:
            return f"cannot read {name}: {error}"
    return None
