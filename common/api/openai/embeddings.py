"""`/v1/embeddings`: returns the last token's final hidden state, cut to `dimensions` and L2-normalised."""

import base64
import math
import secrets
import struct
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Literal

from msgspec import UNSET, Meta

from ...protocol.engine import Priority, Role, Sampling, Submit
from ..backend import ServedModel
from ..errors import ApiError
from ..http.body import Fields
from ..http.json_encoding import Slices, json_array, json_slices
from ..inputs.prompt import (
    CacheSalt,
    Inputs,
    Prompt,
    Rid,
    TokenizeOptions,
    TruncatedLength,
    TruncationSide,
    as_batch,
    batch_tokens,
)
from ..inputs.request import ApiRequest, LoraPath
from ..text.output_processor import SampleOutput
from .base import WITHOUT_EFFECT


class EmbeddingBody(Fields, kw_only=True):
    input: Inputs
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    rid: Rid | None = None
    priority: Priority = 0
    cache_salt: CacheSalt | None = None
    model: str | None = None
    lora_path: LoraPath = None

    # The remaining fields are vLLM's.
    request_id: Rid | None = None
    add_special_tokens: bool = True
    truncate_prompt_tokens: TruncatedLength | None = None
    truncation_side: TruncationSide = "right"

    without_effect: ClassVar[frozenset[str]] = WITHOUT_EFFECT
    unsupported_field_defaults: ClassVar[Mapping[str, object]] = {
        "embed_dtype": "float32",
        "endianness": "native",
        "normalize": True,
        "padding": "do_not_pad",
        "use_activation": True,
    }
    absent_if_empty: ClassVar[frozenset[str]] = frozenset(
        {"request_id", "truncate_prompt_tokens", "truncation_side"}
    )


class EmbeddingRequest(ApiRequest):
    """An embedding request. Each input is a prompt that is only prefilled, and has no hand-off."""

    def __init__(self, body: EmbeddingBody, model: ServedModel, role: Role | None) -> None:
        super().__init__(body, model, role)
        if reason := model.options.unsupported_pooling:
            raise ApiError(400, f"this model's embeddings are not plain last-token pooling: {reason}")
        sizes = model.options.embedding_sizes
        if body.dimensions and sizes is not UNSET and body.dimensions not in sizes:
            message = (
                f"`dimensions` of {body.dimensions} is not a Matryoshka size of this model; its config.json "
                f"(is_matryoshka, matryoshka_dimensions) allows {', '.join(map(str, sizes)) or 'none'}"
            )
            raise ApiError(400, message, "dimensions")
        self.id = body.rid or body.request_id or self.id
        self._body = body
        options = TokenizeOptions(body.add_special_tokens, body.truncate_prompt_tokens, body.truncation_side)
        prompts = batch_tokens(model, *as_batch(body.input, "input"), "input", options)
        for tokens in prompts:
            self._add(
                Prompt(self.id, Submit(secrets.token_hex(16), tokens, Sampling(1), embed=True)), len(prompts)
            )

    def full_response(self, outputs: Sequence[SampleOutput]) -> Slices:
        states = [self._hidden_state(output) for output in outputs]
        data = json_array(
            [{"object": "embedding", "index": index, "embedding": self._vector(state)}]
            for index, state in enumerate(states)
        )
        size = sum(len(prompt.tokens) for prompt in self.prompts)
        usage = {"prompt_tokens": size, "total_tokens": size}
        return json_slices({"object": "list", "data": data, "model": self.model_name, "usage": usage})

    def _hidden_state(self, output: SampleOutput) -> Sequence[float]:
        state, dimensions = output.prompt_output.embedding, self._body.dimensions
        if state is None:
            raise ApiError(409, "the request was aborted")
        if dimensions and dimensions > len(state):
            message = f"`dimensions` of {dimensions} is more than the {len(state)} that this model has"
            raise ApiError(400, message, "dimensions")
        return state

    def _vector(self, state: Sequence[float]) -> list[float] | str:
        state = state[: self._body.dimensions]
        norm = math.hypot(*state) or 1.0
        vector = [value / norm for value in state]
        if self._body.encoding_format == "float":
            return vector
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
