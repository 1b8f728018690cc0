"""The base class of all layers, and the context that their constructors receive.

A layer is built in two steps. Its constructor only records names and shapes, so the memory planner can size
a model before any weight is downloaded. `load_weights` then allocates and fills the tensors.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from torch import Tensor

from ..data_parallel.dispatch import TokenDispatcher
from ..distributed.collectives import Collectives
from ..models.sharding import Sharding
from ..quantization.base import WeightContext
from .parameter import Parameters, WeightSource


@dataclass(frozen=True)
class LayerContext(WeightContext):
    """What all layers of one rank share. A model that is built only to be sized can leave the defaults."""

    sharding: Sharding
    collectives: Collectives = field(default_factory=Collectives)
    cos_sin: Sequence[Tensor] = ()  # from `ModelSource.cos_sin`
    has_kv_scales: bool = False  # whether the KV cache is quantised
    # The layer types in which an image's tokens all see each other.
    bidirectional_layers: frozenset[str] = frozenset()
    dispatcher: TokenDispatcher | None = None  # set with DP attention


class Layer:
    """A node in a model's tree of layers. A subclass with weights overrides `create` and `size_bytes`.

    As in `torch.nn.Module`, the layers among its attributes are its sublayers. It is not such a module
    itself, because their hooks and attribute lookups would add to every eager step.
    """

    parameters: Parameters | None = None  # this layer's own table, which `load_weights` creates

    def create(self) -> Parameters:
        """Allocates this layer's own tensors, and returns the table that says how to fill them."""
        return {}

    def finish(self) -> None:
        """Prepares the kernels' arguments, once this layer and its sublayers have been loaded."""

    def size_bytes(self) -> int:
        """Returns the size of this layer's own matrices. Norm weights and biases are too small to count."""
        return 0

    def sublayers(self) -> Iterable[object]:
        """Returns the attributes that may be layers, in the order of loading. A tuple may hold several."""
        values = (value if isinstance(value, tuple) else (value,) for value in vars(self).values())
        return chain.from_iterable(values)

    def walk(self) -> Iterator["Layer"]:
        """Yields every layer of this tree, with each layer after its sublayers."""
        for sublayer in self.sublayers():
            if isinstance(sublayer, Layer):
                yield from sublayer.walk()
        yield self

    def total_bytes(self) -> int:
        return sum(layer.size_bytes() for layer in self.walk())

    def load_weights(self, checkpoint: WeightSource, before_read: Callable[[], None] = lambda: None) -> None:
        """Loads this tree one layer at a time, so that only one layer's scratch memory is in use at once.

        A tensor that exists already is overwritten in place, and so keeps its address.
        """
        for layer in self.walk():
            layer.parameters = layer.parameters or layer.create()
            for name in layer.parameters:
                before_read()
                layer.parameters[name].load(checkpoint, name)
            layer.finish()
