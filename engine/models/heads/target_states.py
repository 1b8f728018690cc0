"""Collects the hidden states that a draft head reads from the target model's forward pass."""

from dataclasses import dataclass

from torch import Tensor


@dataclass
class TargetStates:
    """Asks `Decoder.forward` for hidden states of all its tokens, and receives them in `tensor`.

    `layers` names the layers whose inputs are wanted, and `num_layers` stands for the last layer's output. If
    `layers` is empty, the output of the final norm is wanted instead.
    """

    layers: tuple[int, ...]
    num_layers: int  # of the target model
    tensor: Tensor  # [tokens, the wanted states side by side]

    @property
    def needs_last_layer(self) -> bool:
        """Whether the last layer must run for all tokens, and not only for those that need logits."""
        return not self.layers or self.num_layers in self.layers

    def record_input(self, layer: int, residual: Tensor) -> None:
        width = residual.shape[1]
        for index, wanted in enumerate(self.layers):
            if wanted == layer:
                self.tensor[:, index * width : (index + 1) * width] = residual

    def record_output(self, residual: Tensor, normalized: Tensor) -> None:
        """Takes the last layer's output, before and after the final norm."""
        self.record_input(self.num_layers, residual)
        if not self.layers:
            self.tensor = normalized
