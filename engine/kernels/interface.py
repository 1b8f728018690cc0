"""The interface between the model's layers and a device's kernels, and the argument types that they share.

`TritonKernels` implements it for GPUs, and `TorchKernels` in plain PyTorch for the CPU. Attention has
interfaces of its own, in the `interface.py` of `attention/`, `mla/` and `delta_net/`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from .attention.interface import AttentionBackends
from .delta_net.interface import DeltaNetBackend, DeltaNetShape
from .mla.interface import MlaBackend, MlaHeadShape, SparseMlaBackend

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
Activation = Literal["silu", "gelu"]  # of a gated MLP; "gelu" is the tanh approximation
AllReduceMax = Callable[[Tensor], Tensor]  # returns the elementwise maximum over the tensor-parallel ranks


class Routing(NamedTuple):
    """How an MoE layer's router picks experts. The fingerprint hashes these values in this order."""

    num_experts: int
    top_k: int
    # The scores are a sigmoid of the logits, not a softmax. As in DeepSeek V3, a correction bias then takes
    # part in the choice, and a group of experts is ranked by the sum of its two best scores.
    sigmoid: bool = False
    renormalize: bool = False  # whether the top-k scores are scaled to sum to 1
    scale: float = 1.0
    num_groups: int = 1
    top_k_groups: int = 1  # a token picks its experts only from this many best groups


class ExpertActivation(NamedTuple):
    """The gated activation between an expert's two GEMMs.

    "gelu" is the tanh approximation. "clamped_swiglu" is gpt-oss's: it clamps the gate from above and `up`
    from both sides at `limit`, and returns `gate * sigmoid(alpha * gate) * (up + 1)`.
    """

    kind: Literal["silu", "gelu", "clamped_swiglu"]
    alpha: float | None = None
    limit: float | None = None


SILU = ExpertActivation("silu")


class ScaledMatrix(NamedTuple):
    """An FP8 or INT8 weight matrix with its scales. A weight is its value times its scale.

    For a stack of experts, both tensors have one more leading dimension.
    """

    values: Tensor  # [outputs, inputs]
    scales: Tensor  # [groups, outputs], float32
    group: int  # the number of input columns that share a scale; the last group may be shorter
    quantizes_inputs: bool  # whether activations are quantised to the type of `values` too (W8A8, not W8A16)
    input_scale: float | None  # the static activation scale; None gives each token a dynamic one
    # Only for INT8 with dynamic activation scales, if TP splits the inputs of a linear layer or of experts. A
    # token's scale comes from its largest input on any rank, so that every TP size rounds alike. FP8 achieves
    # that without a collective.
    all_reduce_max: AllReduceMax | None = None


class PackedMatrix(NamedTuple):
    """A weight-only quantised matrix with a scale for each group of inputs (W4A16 or W8A16).

    Every checkpoint format is converted to this one layout while it loads. A weight is `(code - zero point) *
    scale` for the integer kinds, and `E2M1(code) * scale * output scale` for "fp4". For a stack of experts,
    every tensor has one more leading dimension.
    """

    kind: Literal["int4", "int8", "fp4"]
    # uint8 [outputs, inputs], or for four bits [outputs, inputs / 2] with the even input in the low nibble.
    codes: Tensor
    # [groups, outputs]. Integers have the model's dtype, NVFP4 has FP8, and MXFP4 has uint8 exponents (E8M0).
    scales: Tensor
    group: int  # the number of input columns that share a scale; the last group may be shorter
    zero_points: Tensor | None = None  # uint8 [groups, outputs]; None means the middle code, 8 or 128
    output_scales: Tensor | None = None  # float32 [outputs]: NVFP4's scale of each fused module
    # int32 [inputs]: each column's row of `scales`, if groups are not consecutive (GPTQ's activation order).
    column_groups: Tensor | None = None


ExpertMatrix = Tensor | ScaledMatrix | PackedMatrix  # one matrix for each expert, stacked


class ExpertWeights(NamedTuple):
    """The routed experts of one MoE layer that one rank holds. The gate rows come before the up rows."""

    first: int  # the global index of this rank's first expert
    gate_up: ExpertMatrix  # [local experts, 2 * intermediate, hidden]
    down: ExpertMatrix  # [local experts, hidden, intermediate]
    gate_up_bias: Tensor | None = None  # [local experts, 2 * intermediate]
    down_bias: Tensor | None = None  # [local experts, hidden]; of the ranks that split an expert, one has it


def stack_shape(matrix: ExpertMatrix) -> tuple[int, int, int]:
    """Returns the numbers of experts, outputs and inputs of a stack of matrices."""
    if isinstance(matrix, PackedMatrix):
        experts, outputs, row_bytes = matrix.codes.shape
        return experts, outputs, row_bytes * (1 if matrix.kind == "int8" else 2)
    experts, outputs, inputs = (matrix.values if isinstance(matrix, ScaledMatrix) else matrix).shape
    return experts, outputs, inputs


class MoeSpec(NamedTuple):
    """The parts of an MoE layer that do not depend on the weight format of its experts."""

    routing: Routing
    router_weight: Tensor  # [all experts, hidden], in `dtype` or float32; the logits are float32 either way
    dtype: torch.dtype  # of the layer's input and output
    activation: ExpertActivation = SILU
    # These three are float32 [all experts].
    logit_bias: Tensor | None = None  # the bias of the router's GEMM
    correction_bias: Tensor | None = None  # affects which experts are chosen, but not their routing weights
    expert_scales: Tensor | None = None  # multiplies each expert's routing weight
    # LongCat-Flash's zero-computation experts: this many of the router's last experts have no weights, and
    # return their input. It is 0 on all ranks but one, because the ranks' outputs are summed.
    zero_experts: int = 0


class AdapterStack(NamedTuple):
    """The LoRA matrices of all adapters for one layer.

    The layer's output has up to three parts, such as Q, K and V. An adapter with a lower rank is padded with
    zeros.
    """

    down: Tensor  # LoRA A: [adapters, parts, rank, inputs]; the rank is a multiple of 16
    up: Tensor  # LoRA B, times the adapter's scale: [adapters, outputs, rank]
    bounds: tuple[int, ...]  # the output column at which each part starts, and then the end


class AdapterWork(NamedTuple):
    """A step's tokens, grouped into tiles that have one adapter each. Unused entries hold -1."""

    adapters: Tensor  # [tiles]
    tokens: Tensor  # [tiles, tokens]


class GemmWeights(NamedTuple):
    """A weight matrix as the Hopper GEMM and GEMV kernels take it. With `scales`, it is FP8 or INT8."""

    values: Tensor
    bias: Tensor | None
    scales: Tensor | None = None

    @property
    def has_blocks(self) -> bool:
        """Whether an output has a scale for each block of inputs, and not just one."""
        return self.scales is not None and len(self.scales) > 1


class Norm(NamedTuple):
    """The arguments of an RMSNorm."""

    weight: Tensor
    eps: float


class LinearKernel(ABC):
    """The GEMM of one linear layer, bound to that layer's weights.

    The main subclasses are `TorchLinear`, `HopperLinear`, `ScaledLinear`, `PackedLinear` and `LoraLinear`.
    `gemm/cpu.py` has those of the CPU.

    A subclass must implement `forward`. The other methods run the GEMM together with a neighbouring
    operation. By default they launch each separately, and a subclass overrides those that it can fuse.
    """

    is_repacked = False  # whether the kernel reads its own copy of the weights, not the tensors it was given

    def __init__(self, kernels: "Kernels") -> None:
        self._kernels = kernels

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor:
        """Maps [tokens, inputs] to [tokens, outputs]."""

    def norm_forward(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        """Adds `x` to `residual` in place, normalises the sum, and runs the GEMM on the result."""
        return self.forward(self._kernels.add_norm(x, residual, norm))

    def act_forward(self, gate_up: Tensor, activation: Activation = "silu") -> Tensor:
        """Runs the GEMM on activation(gate) * up."""
        return self.forward(self._kernels.act_and_mul(gate_up, activation))

    def forward_add_residual(self, x: Tensor, residual: Tensor) -> Tensor | None:
        """Runs a GEMM whose output belongs in `residual`, and returns what the next `add_norm` must add.

        That is the whole output, or its split-K partial sums, or None if the GEMM has added it already.
        """
        return self.forward(x)

    def fused_mlp(
        self,
        down: "LinearKernel",
        x: Tensor | None,
        residual: Tensor,
        norm: Norm,
        add_residual: bool,
        activation: Activation = "silu",
    ) -> Tensor | None:
        """Runs the norm, this gate-up GEMM, the gated `activation` and the `down` GEMM.

        With `add_residual`, the result has the same meaning as that of `forward_add_residual`.
        """
        return down.act_forward(self.norm_forward(x, residual, norm), activation)


class TorchLinear(LinearKernel):
    """PyTorch's own GEMM, which on a GPU is cuBLAS."""

    def __init__(self, kernels: "Kernels", weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(kernels)
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class SharedExperts(NamedTuple):
    """The SiLU-gated MLP that an MoE layer runs on every token."""

    gate_up: LinearKernel
    down: LinearKernel
    gate_weight: Tensor | None  # [1, hidden]: the sigmoid of this projection scales the MLP's output
    # The weights of both GEMMs, if they are unquantised and have no bias or LoRA. `moe/gemv.py` fuses them.
    matrices: tuple[Tensor, Tensor] | None

    def forward(self, kernels: "Kernels", x: Tensor) -> Tensor:
        """Maps the normalised [tokens, hidden] to the shared experts' output, of the same shape."""
        out = self.down.act_forward(self.gate_up.forward(x))
        if self.gate_weight is None:
            return out
        return kernels.sigmoid_mul(out, kernels.small_linear(x, self.gate_weight).expand_as(out)[:, None])


class ChosenExperts(NamedTuple):
    """A router's result. Both tensors are contiguous [tokens, top_k]."""

    experts: Tensor  # int32, numbered among all of the layer's experts
    weights: Tensor  # float32


class MoeKernel(ABC):
    """The router and this rank's routed experts of one MoE layer, bound to their weights."""

    is_repacked = False  # whether the kernel reads its own copy of the experts, not the tensors it was given

    def __init__(self, kernels: "Kernels") -> None:
        self._kernels = kernels

    @abstractmethod
    def forward(self, x: Tensor, shared: Tensor | None = None, router_input: Tensor | None = None) -> Tensor:
        """Returns the weighted sum of the outputs of this rank's experts, plus `shared`.

        All the tensors are contiguous [tokens, hidden]. The router reads `router_input`, or by default `x`.
        """

    @abstractmethod
    def choose_experts(self, router_input: Tensor) -> ChosenExperts:
        """Runs only the router, on at least one token. The chosen experts may be on any rank."""

    @abstractmethod
    def forward_chosen(self, x: Tensor, chosen: ChosenExperts) -> Tensor:
        """Runs this rank's experts as `forward` does, for tokens that another rank may have routed.

        Zero-computation experts add nothing here, because a token need not leave its own rank for them.
        """

    def norm_forward(
        self, x: Tensor | None, residual: Tensor, norm: Norm, shared: SharedExperts | None, add_residual: bool
    ) -> Tensor | None:
        """Adds `x` to `residual` in place, normalises the sum, and runs the routed and the shared experts.

        With `add_residual`, it may add the output to `residual` itself, and the result is then None.
        """
        normed = self._kernels.add_norm(x, residual, norm)
        return self.forward(normed, shared.forward(self._kernels, normed) if shared else None)


class Kernels(Protocol):
    """The kernels of one model on one device."""

    num_sms: int  # the SMs that later launches will run on; pdmux lowers it while it captures a graph
    is_batch_invariant: bool  # whether these are the kernels of deterministic mode; see `invariant/`
    attention: AttentionBackends

    def linear(self, weight: Tensor, bias: Tensor | None, shared: bool = False) -> LinearKernel:
        """Picks the GEMM for an unquantised matrix.

        A `shared` matrix is also used elsewhere, as a tied embedding is, so repacking it would double its
        memory.
        """

    def scaled_linear(self, matrix: ScaledMatrix, bias: Tensor | None, dtype: torch.dtype) -> LinearKernel:
        """Picks the GEMM for an FP8 or INT8 matrix. Its output has the type `dtype`."""

    def packed_linear(self, matrix: PackedMatrix, bias: Tensor | None, dtype: torch.dtype) -> LinearKernel:
        """Picks the GEMM for a weight-only quantised matrix. Its output has the type `dtype`."""

    def small_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """Multiplies [tokens, inputs] by [outputs, inputs], a matrix too small to be worth binding."""

    def mla(self, shape: MlaHeadShape) -> MlaBackend:
        """Returns the back end of the dense MLA layers with this shape. `attention` lists it."""

    def sparse_mla(self, shape: MlaHeadShape) -> SparseMlaBackend:
        """Like `mla`, for a shape that has an indexer."""

    def moe(self, spec: MoeSpec, experts: ExpertWeights) -> MoeKernel:
        """Picks the kernels of an MoE layer."""

    def delta_net(self, shape: DeltaNetShape) -> DeltaNetBackend:
        """Returns the back end of the Gated DeltaNet layers with this shape. `attention` lists it."""

    def add_norm(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        """Adds `x` to `residual` in place, and returns the RMSNorm of the sum.

        `x` may be split-K partial sums, [splits, tokens, hidden], and the norm's weight may be float32.
        """

    def act_and_mul(self, gate_up: Tensor, activation: Activation = "silu") -> Tensor:
        """Returns activation(gate) * up. `gate_up` is [tokens, 2 * intermediate], with the gate first."""

    def sigmoid_mul(self, x: Tensor, gate: Tensor) -> Tensor:
        """Multiplies contiguous `x`, [tokens, heads * size], by sigmoid(gate) in place, and returns it.

        `gate` is [tokens, heads, size], with any strides.
        """

    def encoder_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        bounds: Tensor,
        max_length: int,
        scale: float,
    ) -> None:
        """Writes to `out` the attention, without a mask, within each of a vision tower's sequences.

        The four tensors are [patches, heads, size], and a patch's heads are contiguous. `bounds` is int32,
        with each sequence's first patch and then the end. No sequence is longer than `max_length`.
        """

    def rotate_halves(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Applies a vision tower's RoPE in place to `x`, which is laid out as for `encoder_attention`.

        `cos` and `sin` are contiguous [patches, size], with two equal halves.
        """

    def group_by_adapter(self, ids: Tensor, adapters: int) -> AdapterWork:
        """Groups the tokens into tiles by adapter. `ids` has each token's adapter, or -1 for none."""

    def add_adapters(self, out: Tensor, x: Tensor, stack: AdapterStack, work: AdapterWork) -> Tensor:
        """Adds each token's LoRA update for `x` to contiguous `out` in place, and returns `out`."""

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """Replaces [rows, vocabulary] by `cap * tanh(logits / cap)` in place, and returns it."""

    def log_softmax(self, logits: Tensor) -> Tensor:
        """Maps [rows, vocabulary] to float32 logprobs of the same shape."""

    def resolve_spans(
        self, tokens: Tensor, positions: Tensor, rows: Tensor, state: Tensor, scratch_row: int
    ) -> Tensor:
        """Adds each row's kept tokens to `positions`, in place, and returns `tokens` without placeholders.

        `state` is `RowState.shared`. The placeholder -1 - n stands for `state[n, row]`, or for 0 if that is
        negative, and `state[-1, row]` counts the kept tokens. The scratch row's positions stay as they are.
        """

    def find_ngram(
        self, history: Tensor, rows: Tensor, lasts: Tensor, min_length: int, max_length: int
    ) -> Tensor:
        """Finds where the tokens `history[row, : last + 1]` have had their last few tokens before.

        It returns the last position of the longest match, and of those the latest, or -1 if none is at least
        `min_length` long. A match counts up to `max_length`. `history` is [any, context], and the other
        tensors are [requests]. All are int32.
        """

    def sample(
        self,
        logits: Tensor,
        draws: Tensor,
        last_sampled: Tensor,
        filtered: bool,
        raw: bool,
        is_draft: bool = False,
    ) -> Tensor:
        """Returns a token for each row of `draws`, and stores it in `last_sampled`. See sampling/seeding.py.

        If the logits are the model's own (`raw`), NaN or infinity in them gives `NO_TOKEN` in the result.
        `last_sampled` always gets a valid token, because the next step embeds it. A draft token need not be
        exact, so with `is_draft` the filters may keep a few tokens more or fewer.
        """
