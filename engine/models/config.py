"""A model's shape, read through transformers and checked against what the decoder can run."""

import json
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...common.errors import SetupError
from ..quantization.config import Fp8Scheme, read_scheme
from .registry import FAMILIES, FULL, SLIDING, ArchConfig, MoeConfig, check_common_fields

# The other kinds change their frequencies with a sequence's length, so cached keys would go stale.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class ModelConfig:
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    eps: float
    tied_embeddings: bool
    traits: ArchConfig
    rope: dict[str, Any]
    max_positions: int

    def digest(self) -> str:
        return sha256(msgspec.json.encode(self, order="sorted")).hexdigest()[:16]

    def mixture_at(self, layer: int) -> MoeConfig | None:
        mixture = self.traits.mixture
        return mixture if mixture and layer in mixture.layers else None

    def window_at(self, layer: int) -> int | None:
        return None if layer in self.traits.full_layers else self.traits.window

    @cached_property
    def pattern(self) -> list[bool]:
        """Which layers have a window, for as many as it takes to repeat. Each of those begins a group."""
        kinds = [self.window_at(layer) is not None for layer in range(self.layers)]
        return next(kinds[:n] for n in range(1, self.layers + 1) if kinds[n:] == kinds[: self.layers - n])

    @property
    def layers_in_a_page(self) -> int:
        """One of each repeat. Where the last repeat is cut short, some groups leave its room empty."""
        return -(-self.layers // len(self.pattern))

    def group_at(self, layer: int) -> int:
        pattern = self.pattern
        return sorted(range(len(pattern)), key=pattern.__getitem__).index(layer % len(pattern))

    def layers_of(self, repeats: range) -> range:
        return range(self.layers)[repeats.start * len(self.pattern) : repeats.stop * len(self.pattern)]

    @property
    def activations(self) -> int:
        """How many numbers a layer holds at once for one token, at most."""
        count = 3 * self.mlp_size + 4 * self.hidden_size + 4 * self.heads * self.head_size
        if mixture := self.traits.mixture:
            routing = mixture.routing
            count += routing.top_k * (mixture.width + self.hidden_size) + 4 * routing.num_experts
            count += 3 * mixture.shared_width + 2 * self.hidden_size
        return count + (2 * self.heads * self.head_size if self.traits.latent else 0)

    def context_length(self, asked: int | None) -> int:
        if asked is None:
            return self.max_positions
        if asked > self.max_positions:
            raise SetupError(f"--context-length {asked} is beyond this model's limit of {self.max_positions}")
        return asked


@dataclass(frozen=True)
class ModelSource:
    """What a model's folder says, apart from its weights."""

    config: ModelConfig
    dtype: str  # of the checkpoint
    eos_token_ids: list[int]
    rotations: list[tuple[torch.Tensor, float]]  # frequencies and scale; layers with a window take the last
    scheme: Fp8Scheme | None  # of the checkpoint

    def cos_sin(self, positions: int) -> torch.Tensor:
        """A table for each rotation. Made on the CPU, so that every device rotates by the same numbers."""
        tables = []
        for frequencies, scale in self.rotations:
            angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
            tables.append(torch.cat((angles.cos(), angles.sin()), dim=-1) * scale)
        return torch.stack(tables)


def read_model(folder: Path) -> ModelSource:
    raw = read_json(folder / "config.json")
    # transformers goes by the type alone. A listed architecture can still say that this is a classifier.
    names = raw.get("architectures") or _architecture_of(str(raw.get("model_type")))
    name = str(names[0] if isinstance(names, list) else names)
    if name not in FAMILIES:
        raise SetupError(f"the architecture {name!r} is not supported; these are: {', '.join(FAMILIES)}")
    scheme = _stored_scheme(raw, folder)
    try:
        return _describe(AutoConfig.from_pretrained(folder, trust_remote_code=False), folder, scheme)
    except SetupError:
        raise
    except Exception as error:  # transformers has no one type for a bad value
        raise SetupError(f"cannot use {folder / 'config.json'}: {' '.join(str(error).split())}") from None


def _architecture_of(model_type: str) -> str:
    """Returns the name of the causal language model that has this `model_type`."""
    family = model_type.removesuffix("_text").replace("ministral", "mistral")  # Mistral with `layer_types`
    return f"{family.title().replace('_', '')}ForCausalLM"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text("utf-8"))
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"cannot read {path}: it does not hold a JSON object")
    return content


def _stored_scheme(raw: dict[str, Any], folder: Path) -> Fp8Scheme | None:
    if stated := raw.get("quantization_config") or raw.get("compression_config"):  # its older name
        return read_scheme(stated, folder / "config.json")
    beside = folder / "hf_quant_config.json"
    return read_scheme(read_json(beside), beside) if beside.exists() else None


def _describe(whole: Any, folder: Path, scheme: Fp8Scheme | None) -> ModelSource:
    hf = whole.get_text_config()
    if (architecture := _architecture_of(hf.model_type)) not in FAMILIES:
        raise SetupError(f"model_type={hf.model_type!r} is not supported; these are: {', '.join(FAMILIES)}")
    check_common_fields(whole)
    check_common_fields(hf)
    traits, kv_heads = FAMILIES[architecture](hf), hf.num_key_value_heads
    activation, ours = (hf.hidden_activation, "gelu_pytorch_tanh") if traits.gelu else (hf.hidden_act, "silu")
    if activation != ours:
        raise SetupError(f"the activation {activation!r} is not supported; only {ours!r} is")
    if hf.num_attention_heads % hf.num_key_value_heads:
        raise SetupError(
            f"{hf.num_attention_heads} heads cannot share {hf.num_key_value_heads} KV heads evenly"
        )
    head_size = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    rope, max_positions = dict(hf.rope_parameters), hf.max_position_embeddings
    rotations = [_rotation(hf, head_size, kind) for kind in ((FULL, SLIDING) if FULL in rope else (None,))]
    if rope.get("rope_type") == "yarn" and rope.get("factor"):  # Qwen's recipe leaves the old limit in place
        max_positions = max(max_positions, int(rope["original_max_position_embeddings"] * rope["factor"]))
    if latent := traits.latent:  # to a page it is one head, whose two halves stand for key and value
        kv_heads, head_size = 1, (latent.rank + latent.rotary_size) // 2
    config = ModelConfig(
        layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        mlp_size=hf.intermediate_size,
        heads=hf.num_attention_heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocab_size=hf.vocab_size,
        eps=hf.rms_norm_eps,
        tied_embeddings=bool(whole.tie_word_embeddings),
        traits=traits,
        rope=rope,
        max_positions=max_positions,
    )
    _check_windows(hf, config)
    dtype = str(whole.dtype or "bfloat16").removeprefix("torch.")
    return ModelSource(config, dtype, _eos_token_ids(whole, folder), rotations, scheme)


def _check_windows(hf: Any, config: ModelConfig) -> None:
    """Refuses a sliding window that the family's attention does not have.

    transformers ignores such a window in a forward pass, but its KV cache applies it while generating.
    """
    window = getattr(hf, "sliding_window", None) or 0
    if stated := getattr(hf, "layer_types", None):
        actual = [FULL if config.window_at(layer) is None else SLIDING for layer in range(config.layers)]
        if list(stated) != actual:
            raise SetupError(f"layer_types is not supported for model_type={hf.model_type!r}; remove it")
    elif not config.traits.window and 0 < window < config.max_positions:
        raise SetupError(
            f"sliding_window={window} is not supported for model_type={hf.model_type!r}; "
            "remove it to attend to the whole context"
        )


def _rotation(hf: Any, head_size: int, layer_type: str | None) -> tuple[torch.Tensor, float]:
    rope = hf.rope_parameters[layer_type] if layer_type else hf.rope_parameters
    if (kind := rope["rope_type"]) not in _ROPE_TYPES:
        raise SetupError(f"rope scaling {kind!r} is not supported; these are: {', '.join(_ROPE_TYPES)}")
    if rope.get("partial_rotary_factor", getattr(hf, "partial_rotary_factor", None) or 1.0) != 1.0:
        raise SetupError("a partial_rotary_factor is not supported")
    if kind == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size), 1.0
    return ROPE_INIT_FUNCTIONS[kind](hf, layer_type=layer_type)


def _eos_token_ids(whole: Any, folder: Path) -> list[int]:
    hf, generation = whole.get_text_config(), folder / "generation_config.json"
    stated = {folder / "config.json": getattr(whole, "eos_token_id", None) or hf.eos_token_id}
    if generation.exists():
        stated[generation] = read_json(generation).get("eos_token_id")
    found: set[int] = set()
    for path, value in stated.items():
        ids = value if isinstance(value, list) else [] if value is None else [value]
        if not all(isinstance(token, int) for token in ids):
            raise SetupError(f"eos_token_id in {path} must be a number or a list of numbers, not {value!r}")
        found.update(ids)
    return sorted(token for token in found if 0 <= token < hf.vocab_size)
