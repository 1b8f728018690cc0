"""The `QuantConfig` of a quantised checkpoint, and what the readers of each publisher's configuration share.

The configuration says which formats a checkpoint uses. The stored tensors say which of them a module has,
because published ignore lists are often incomplete. The configuration's lists of modules decide only between
formats whose tensors look alike, and where there are no tensors: for dummy weights, and before a download.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from ....common.errors import SetupError
from ...kernels.interface import FP8
from ...layers.parameter import UNQUANTIZED_DTYPES, WEIGHT_NAMES, Parameter, TensorSource, WeightSource
from ..base import QuantConfig
from ..formats.base import UNQUANTIZED_FORMAT, AnyFormat, ModuleShard, StoredFormat
from ..formats.dummy import DummyFormat
from ..formats.scaled import ScaledFormat

Size = Annotated[int, Meta(ge=1, le=2**20)]
Stored = StoredFormat[Any]
Selector = Callable[[str], object]  # its result is true for the names of the modules that it selects
_SCALE_NAMES = ("weight_scale", "weight_scale_inv", "scales")
_Fields = TypeVar("_Fields", bound=Struct)


class Unsupported(Exception):
    """Names the feature of a checkpoint's quantisation that the engine does not have."""


def parse_fields(fields: object, kind: type[_Fields]) -> _Fields:
    """Checks a JSON object against a struct. As in pydantic, "4" and 4.0 mean 4, and "true" is true."""
    return msgspec.convert(fields, kind, strict=False)


@dataclass(frozen=True)
class Rule:
    """Gives the selected modules a format, or with None leaves them unquantised."""

    selects: Selector
    format: Stored | None


class CheckpointConfig(QuantConfig):
    """The formats of a quantised checkpoint. Of its `rules`, the first that selects a module applies.

    `flags` are the values of `--quantization` that agree with the checkpoint. The first is its method's name.
    `unquantized_inputs` names the type of any quantised activations that the engine leaves in 16 bits.
    """

    def __init__(self, flags: Sequence[str], rules: Sequence[Rule], unquantized_inputs: str = "") -> None:
        self._rules, self.unquantized_inputs = rules, unquantized_inputs
        self.formats = list(dict.fromkeys(rule.format for rule in rules if rule.format))
        self.is_fp8 = all(isinstance(each, ScaledFormat) and each.dtype == FP8 for each in self.formats)
        self.has_scale_groups = any(each.group or not isinstance(each, ScaledFormat) for each in self.formats)
        self.flags = list(dict.fromkeys([*flags, "fp8"] if self.is_fp8 else flags))

    @property
    def name(self) -> str:
        return " and ".join(sorted({each.description for each in self.formats}))

    def format_of(self, source: TensorSource, module: str, is_lm_head: bool = False) -> AnyFormat:
        if not source.has_stored_tensors:
            is_embedding = is_lm_head and not module.endswith("lm_head")  # which the head is tied to
            stated = None if is_embedding else self._stated_format(module)
            return DummyFormat(stated) if stated else UNQUANTIZED_FORMAT
        dtypes = {name: source.dtype_of(f"{module}.{name}") for name in WEIGHT_NAMES}
        matching = [each for each in self.formats if dtypes[each.weight_name] == each.weight_dtype]
        if len(matching) == 1:
            return matching[0]
        has_scales = any(source.dtype_of(f"{module}.{name}") for name in _SCALE_NAMES)
        if not matching and dtypes["weight"] in UNQUANTIZED_DTYPES and not has_scales:
            return UNQUANTIZED_FORMAT
        stated = self._stated_format(module)
        if matching and stated not in matching:
            raise SetupError(
                f"'{module}.{matching[0].weight_name}' is quantised, but the checkpoint's configuration does "
                "not say in which of its formats"
            )
        return stated or UNQUANTIZED_FORMAT  # if the tensors do not match it, loading them says how

    def load_dequantized(self, checkpoint: WeightSource, name: str, parameter: Parameter) -> None:
        module, _, tensor = name.rpartition(".")
        if tensor != "weight" or len(parameter.shards) != 2:
            super().load_dequantized(checkpoint, name, parameter)
            return
        shard = ModuleShard(module, parameter.shards[0], parameter.shards[1], parameter.data.dtype)
        self.format_of(checkpoint, module).load_dequantized(checkpoint, shard, parameter.data)

    def check_is_used(self, names: Collection[str], source: TensorSource) -> None:
        """Refuses a checkpoint with these tensors if it has no quantised matrix at all.

        An FP8 configuration is exempt, because scripts that convert such models to 16 bits leave it in place.
        """
        for stored in self.formats:
            weights = (name for name in names if name.endswith(f".{stored.weight_name}"))
            if self.is_fp8 or stored.weight_dtype in map(source.dtype_of, weights):
                return
        modules = (name.removesuffix(".weight") for name in names if name.endswith("proj.weight"))
        if module := next(filter(self._stated_format, modules), None):
            raise SetupError(
                f"the checkpoint's configuration states {self.flags[0]} quantisation, but '{module}.weight' "
                "and all other matrices are stored without it"
            )

    def _stated_format(self, module: str) -> Stored | None:
        names = list(_published_names(module))
        return next((rule.format for rule in self._rules if any(map(rule.selects, names))), None)


def _published_names(module: str) -> Iterator[str]:
    """Yields a module's name in a text model, and then its names in multimodal checkpoints."""
    yield module
    yield f"language_model.{module}"
    if module.startswith("model."):
        yield module.replace("model.", "model.language_model.", 1)
        yield module.replace("model.", "model.text_model.", 1)


def every_module(name: str) -> bool:
    return True


def modules_under(patterns: Iterable[str] | None) -> Selector:
    """Selects the modules whose names contain one of the patterns as whole components. `*` matches any text.

    So "mlp.gate" selects a router and not `mlp.gate_proj`, and "model.layers.0" selects a whole layer.
    """
    stripped = {pattern.strip(".") for pattern in patterns or ()}
    globs = sorted(re.escape(pattern).replace(r"\*", ".*") for pattern in stripped if "*" in pattern)
    wildcards = re.compile(rf"(?:^|\.)(?:{'|'.join(globs)})(?:$|\.)")

    def selects(name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[start:stop]) for stop in range(1, len(parts) + 1) for start in range(stop))
        return not stripped.isdisjoint(runs) or bool(globs and wildcards.search(name))

    return selects


def modules_matching(pattern: str) -> Selector:
    """Selects the modules whose names start with a match of a regular expression."""
    try:
        return re.compile(pattern).match
    except re.error as error:
        raise Unsupported(f"the invalid regular expression {pattern!r} ({error})") from None


UNQUANTIZED_LM_HEAD = Rule(modules_under(["lm_head"]), None)
