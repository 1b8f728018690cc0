"""Writes tiny MTP and EAGLE-3 heads in their published layouts, each with a reference that drafts plainly.

A reference has no cache. It gets the target's states and the next tokens of whole sequences, and
returns the hidden state for the next draft pass and the logits at every position.
"""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn import functional

from .quantized_models import tensors_of, write_checkpoint
from .tiny_models import VOCAB_SIZE, reference_model, write_model

# For each family with an MTP head, the fields that give a model of one layer the head's kind of layer.
_MOE_LAYER = {"first_k_dense_replace": 0}
_FULL_ATTENTION = {"layer_types": ["full_attention"]}
MTP_FAMILIES = {
    "deepseek_v3": _MOE_LAYER,
    "deepseek_v32": _MOE_LAYER,
    "glm4_moe": _MOE_LAYER,
    "glm4_moe_lite": {"mlp_layer_types": ["sparse"]},
    "glm_moe_dsa": _MOE_LAYER | {"index_topk_pattern": "F"},
    "qwen3_5_text": _FULL_ATTENTION,
    "qwen3_5_moe_text": _FULL_ATTENTION,
    "qwen3_next": _FULL_ATTENTION | {"mlp_only_layers": []},
}
_EPS = 1e-5  # of the EAGLE-3 heads, and unlike the targets'


def _rms_norm(x, weight, eps=_EPS):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def _random_tensors(shapes, spread, seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.normal(1.0 if "norm" in name else 0.0, spread, shape, generator=generator)
        for name, shape in shapes.items()
    }


def target_outputs(path, tokens):
    """Returns transformers' logits, the input of each layer and of the final norm, and that norm's output."""
    model, outputs = reference_model(str(path)), []
    hook = model.model.norm.register_forward_pre_hook(lambda _, inputs: outputs.append(inputs[0]))
    with torch.no_grad(), hook:
        result = model(tokens, output_hidden_states=True)
    return result.logits, [*result.hidden_states[:-1], *outputs], result.hidden_states[-1]


def reference_draft_logits(head, tokens, num_seen):
    """Returns the head's logits at each position of `tokens` but the last.

    The target sees the first `num_seen` tokens. At later positions the head reads its own previous output.
    """
    tokens = torch.tensor([tokens])
    with torch.no_grad():
        hidden = head.read_target(tokens[:, :num_seen])
        while True:
            output, logits = head.forward(hidden, tokens[:, 1 : hidden.shape[1] + 1])
            if hidden.shape[1] == tokens.shape[1] - 1:
                return logits[0]
            hidden = torch.cat((hidden, output[:, -1:]), 1)


@dataclass
class MtpReference:
    """An MTP head whose layer and final norm are those of transformers' model of one layer."""

    target: str  # the model without the head
    path: str  # the model with the head
    layer: torch.nn.Module
    tensors: dict  # the two norms and the projection that precede the layer
    norm_offset: int

    @property
    def settings(self):
        return {"model_path": self.path, "speculative_algorithm": "NEXTN"}

    def read_target(self, tokens):
        return target_outputs(self.target, tokens)[2]

    def forward(self, hidden, next_tokens):
        model = reference_model(self.target)
        inputs = {"enorm": model.get_input_embeddings()(next_tokens), "hnorm": hidden}
        eps = model.config.rms_norm_eps
        joined = [_rms_norm(x, self.norm_offset + self.tensors[name], eps) for name, x in inputs.items()]
        output = self.layer(inputs_embeds=torch.cat(joined, -1) @ self.tensors["eh_proj"].T, use_cache=False)
        return output.last_hidden_state, model.lm_head(output.last_hidden_state)


def with_mtp_head(target, family, folder):
    """Copies the tiny model of this family to `folder` with a random MTP head, and returns its reference."""
    with tempfile.TemporaryDirectory() as one_layer:
        write_model(one_layer, family, seed=1, num_hidden_layers=1, **MTP_FAMILIES[family])
        stored = {name: tensor.clone() for name, tensor in tensors_of(one_layer).items()}
        layer = reference_model.__wrapped__(one_layer).model
    config = reference_model(target).config
    size, is_qwen = config.hidden_size, family.startswith("qwen")
    own = _random_tensors({"enorm": (size,), "hnorm": (size,), "eh_proj": (size, 2 * size)}, 0.2, seed=2)
    prefix = "mtp.layers.0" if is_qwen else f"model.layers.{config.num_hidden_layers}"
    modules = [f"{prefix}.{name}" for name in (*own, "shared_head.norm")]
    if is_qwen:
        modules = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]
    head = {name.replace("model.layers.0", prefix): t for name, t in stored.items() if ".layers.0." in name}
    head |= zip(
        (f"{each}.weight" for each in modules), [*own.values(), stored["model.norm.weight"]], strict=True
    )
    path = write_checkpoint(target, Path(folder), tensors_of(target) | head)
    return MtpReference(target, path, layer, own, norm_offset=int(is_qwen))


@dataclass
class Eagle3Reference:
    """An EAGLE-3 head with random weights. Its heads and its RoPE differ from those of the tiny targets."""

    target: str
    layers: tuple = (2, 1, 0)  # whose inputs it reads; with none, it reads the final norm's output
    hidden_size: int = 64
    kv_heads: int = 4
    draft_vocab_size: int | None = 101  # None if it uses the target's LM head
    has_embedding: bool = False
    has_qk_norm: bool = False
    has_biases: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False
    spread: float = 0.2
    path: str = ""

    heads, head_size, mlp_size, rope_theta = 8, 16, 128, 500.0

    def __post_init__(self):
        size, joined = self.hidden_size, len(self.layers) * reference_model(self.target).config.hidden_size
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        matrices = {
            "q": (queries, 2 * size),
            "k": (keys, 2 * size),
            "v": (keys, 2 * size),
            "o": (size, queries),
        }
        matrices = {f"midlayer.self_attn.{name}_proj": shape for name, shape in matrices.items()}
        matrices |= {"fc": (size, joined)} if self.layers else {}
        biases = {f"{name}.bias": shape[:1] for name, shape in matrices.items() if self.has_biases}
        norms = "hidden_norm", "input_layernorm", "post_attention_layernorm"
        shapes = matrices | {"norm": (size,)} | {f"midlayer.{name}": (size,) for name in norms}
        shapes |= {f"midlayer.mlp.{name}_proj": (self.mlp_size, size) for name in ("gate", "up")}
        shapes["midlayer.mlp.down_proj"] = size, self.mlp_size
        for name, shape, is_present in (
            ("lm_head", (self.draft_vocab_size, size), self.draft_vocab_size),
            ("embed_tokens", (VOCAB_SIZE, size), self.has_embedding),
            ("input_norm", (joined,), self.norm_before_fc),
            *((f"fc_norm.{n}", (joined // len(self.layers),), self.fc_norm) for n in range(len(self.layers))),
            *((f"midlayer.self_attn.{name}_norm", (self.head_size,), self.has_qk_norm) for name in "qk"),
        ):
            shapes |= {name: shape} if is_present else {}
        shapes = {f"{name}.weight": shape for name, shape in shapes.items()} | biases
        self.tensors = _random_tensors(shapes, self.spread, seed=3)
        shuffled = torch.randperm(VOCAB_SIZE, generator=torch.Generator().manual_seed(4))
        self.target_ids = shuffled[: self.draft_vocab_size].sort().values

    @property
    def settings(self):
        head = {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": self.path}
        return {"model_path": self.target} | head

    def read_target(self, tokens):
        return self.project(self.target_states(*target_outputs(self.target, tokens)[1:]))

    def target_states(self, layer_inputs, final):
        return torch.cat([layer_inputs[index] for index in self.layers], -1) if self.layers else final

    def project(self, states):
        if self.norm_before_fc:
            states = self._norm("input_norm", states)
        if self.fc_norm:
            parts = enumerate(states.chunk(len(self.layers), -1))
            states = torch.cat([self._norm(f"fc_norm.{index}", part) for index, part in parts], -1)
        return self._linear("fc", states) if self.layers else states

    def forward(self, hidden, next_tokens):
        model = reference_model(self.target)
        table = self.tensors.get("embed_tokens.weight", model.get_input_embeddings().weight.detach())
        normalized = self._norm("midlayer.hidden_norm", hidden)
        joined = torch.cat((self._norm("midlayer.input_layernorm", table[next_tokens]), normalized), -1)
        stream = (normalized if self.norm_before_residual else hidden) + self._attend(joined)
        x = self._norm("midlayer.post_attention_layernorm", stream)
        gate, up = (self._linear(f"midlayer.mlp.{name}_proj", x) for name in ("gate", "up"))
        stream = stream + self._linear("midlayer.mlp.down_proj", functional.silu(gate) * up)
        output = self._norm("norm", stream)
        logits = output.new_full((*output.shape[:2], VOCAB_SIZE), -torch.inf)
        logits[..., self.target_ids] = output @ self.tensors.get("lm_head.weight", model.lm_head.weight).T
        return output if self.norm_output else stream, logits

    def write_specforge(self, folder, save=None, **fields):
        """Saves the layout of the EAGLE authors and of SpecForge. `fields` are added to config.json."""
        config = self._layer_config() | self._options() | {"architectures": ["LlamaForCausalLMEagle3"]}
        return self._write(folder, config | fields, self.tensors, save)

    def write_speculators(self, folder, **fields):
        """Saves the layout of the `speculators` library."""
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": self._layer_config()}
        config |= self._options() | {"eagle_aux_hidden_state_layer_ids": list(self.layers)}
        tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in self.tensors.items()}
        return self._write(folder, config | fields, tensors)

    def _write(self, folder, config, tensors, save=None):
        folder, tensors = Path(folder), {name: tensor.detach() for name, tensor in tensors.items()}
        if len(self.target_ids) < VOCAB_SIZE:
            tensors["d2t"] = self.target_ids - torch.arange(len(self.target_ids))
            tensors["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), self.target_ids)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        save(tensors) if save else save_file(tensors, folder / "model.safetensors")
        self.path = str(folder)
        return self

    def _options(self):
        names = "draft_vocab_size", "norm_before_fc", "fc_norm", "norm_output"
        return {name: value for name in names if (value := getattr(self, name))}

    def _layer_config(self):
        return {
            "model_type": "qwen3" if self.has_qk_norm else "llama",
            "num_hidden_layers": 1,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.mlp_size,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "attention_bias": self.has_biases,
            "rms_norm_eps": _EPS,
            "rope_theta": self.rope_theta,
            "max_position_embeddings": 16,  # Published heads state less than their targets' contexts too.
            "vocab_size": VOCAB_SIZE,
        }

    def _norm(self, module, x):
        return _rms_norm(x, self.tensors[f"{module}.weight"])

    def _linear(self, module, x):
        return functional.linear(x, self.tensors[f"{module}.weight"], self.tensors.get(f"{module}.bias"))

    def _attend(self, x):
        def heads_of(name):
            heads = self._linear(f"midlayer.self_attn.{name}_proj", x).unflatten(-1, (-1, self.head_size))
            if self.has_qk_norm and name != "v":
                heads = self._norm(f"midlayer.self_attn.{name}_norm", heads)
            return heads.transpose(1, 2)

        def rotated(heads):
            first, second = heads.chunk(2, -1)
            return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)

        frequencies = self.rope_theta ** -(torch.arange(0, self.head_size, 2) / self.head_size)
        angles = torch.outer(torch.arange(x.shape[1]), frequencies)
        cos, sin, (queries, keys, values) = angles.cos(), angles.sin(), map(heads_of, "qkv")
        attended = functional.scaled_dot_product_attention(
            rotated(queries), rotated(keys), values, is_causal=True, enable_gqa=True
        )
        return self._linear("midlayer.self_attn.o_proj", attended.transpose(1, 2).flatten(2))


def write_trained_pair(folder, steps=200):
    """Saves a tiny target, and trains an EAGLE-3 head to predict its greedy tokens. Returns that head.

    The target's embedding is large, so that its next token depends mostly on the last one. A head can learn
    that in a few seconds, and the target's answers do not fall into short loops.
    """
    plain = write_model(folder / "plain", "mistral", spread=0.1, num_hidden_layers=3)
    tensors, name = tensors_of(plain), "model.embed_tokens.weight"
    target = write_checkpoint(plain, folder / "target", tensors | {name: 10 * tensors[name]})
    head, generator = Eagle3Reference(target, draft_vocab_size=300, spread=0.05), torch.Generator()
    tokens = torch.randint(VOCAB_SIZE, (256, 48), generator=generator.manual_seed(0))
    logits, *states = target_outputs(target, tokens)
    states, expected = head.target_states(*states), logits[..., head.target_ids].mul(4).softmax(-1)
    optimizer = torch.optim.Adam([tensor.requires_grad_() for tensor in head.tensors.values()], 0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, steps)
    with torch.enable_grad():
        for rows in torch.randint(len(tokens), (steps, 8), generator=generator):
            _, drafted = head.forward(head.project(states[rows, :-1]), tokens[rows, 1:])
            optimizer.zero_grad()
            (-expected[rows, 1:] * drafted[..., head.target_ids].log_softmax(-1)).sum(-1).mean().backward()
            optimizer.step()
            schedule.step()
    return head.write_specforge(folder / "head")
