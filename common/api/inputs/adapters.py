"""Which LoRA adapter a request names, in SGLang's spellings or vLLM's."""

from ..backend import ServedModel
from ..errors import ApiError

LoraPath = str | list[str | None] | None  # one for all prompts, or one for each

STANDS_FOR_NO_NAME = ("", "default", "unknown")  # SGLang and its router put these in place of no name
_MOST_NAMES_SHOWN = 32


def adapters_named(model: ServedModel, asked: str | None, lora_path: LoraPath) -> LoraPath:
    """`asked` is the body's `model`. Every name in the result is one of the model's adapters."""
    given = (lora_path or None) if not isinstance(lora_path, list) else [each or None for each in lora_path]
    names = set(given) if isinstance(given, list) else {given}
    for name in names:
        if name is not None and name not in model.adapters:
            raise _unknown(400, "adapter", name, model, "lora_path")
    in_model = adapter_in(model, asked or "", is_strict=not any(names))
    if in_model and given and names != {in_model}:
        raise ApiError(400, "`model` and `lora_path` name different adapters; give one", "lora_path")
    return given or in_model


def adapter_in(model: ServedModel, asked: str, is_strict: bool = True) -> str | None:
    """Any name will do for a model without adapters. With them, a misspelt one must not get the base."""
    if asked in model.adapters:
        return asked
    if asked == model.name or asked in model.aliases or asked in STANDS_FOR_NO_NAME:
        return None
    is_of_the_base = asked.startswith(f"{model.name}:")
    name = asked[len(model.name) + 1 :] if is_of_the_base else asked.partition(":")[2]
    if name in model.adapters:
        return name
    if name and (is_of_the_base or model.adapters):
        raise _unknown(404, "adapter", name, model, "model")
    if model.adapters and is_strict and not is_of_the_base:
        raise _unknown(404, "model or adapter", asked, model, "model")
    return None


def _unknown(status: int, kind: str, name: str, model: ServedModel, param: str) -> ApiError:
    shown = [*map(repr, model.adapters)]
    shown[_MOST_NAMES_SHOWN:] = ["and more (see GET /v1/models)"] if shown[_MOST_NAMES_SHOWN:] else []
    known = f"the adapters {', '.join(shown)}" if shown else "no adapters (see --lora-paths)"
    return ApiError(status, f"there is no {kind} {name[:200]!r}; the model {model.name!r} has {known}", param)
