"""The interface through which layers learn the formats of their modules, and the context of their weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.interface import Kernels
from ..layers.parameter import Parameter, TensorSource, WeightSource, copy_shard
from .formats.base import UNQUANTIZED_FORMAT, AnyFormat


@dataclass(frozen=True)
class WeightContext:
    """Where a rank's weights come from, in which format they are kept, and which kernels run them."""

    checkpoint: WeightSource
    quant: "QuantConfig"
    dtype: torch.dtype
    device: torch.device
    kernels: Kernels

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)


class QuantConfig:
    """Chooses the weight format of each module of a model. This base class quantises nothing."""

    has_scale_groups = False  # whether some format packs consecutive inputs together, or gives them a scale

    @property
    def name(self) -> str | None:
        """The description that the fingerprint and the log carry."""
        return None

    def format_of(self, source: TensorSource, module: str, is_lm_head: bool = False) -> AnyFormat:
        """Returns the format of a linear module, such as `model.layers.3.mlp.experts.7.up_proj`."""
        return UNQUANTIZED_FORMAT

    def load_dequantized(self, checkpoint: WeightSource, name: str, parameter: Parameter) -> None:
        """The weight loader of a matrix that stays unquantised, even if the checkpoint has quantised it."""
        copy_shard(checkpoint, name, parameter)


UNQUANTIZED = QuantConfig()
