"""Reads a model's processor files into an `ImageSpec`, and builds transformers' processors from one.

A worker reads the spec at start-up and publishes it in `WorkerInfo`. Its engine, its API server and every
router then build the same processors. They use transformers' PIL back end and leave out the video and audio
processors, so they need neither torch nor torchvision.
"""

import copy
import functools
import importlib
import inspect
import json
from collections.abc import Mapping
from typing import Any

import msgspec
from PIL import Image

from ..errors import SetupError
from ..protocol.images import ImageSpec
from .pixtral import PixtralProcessor

_MAX_CACHED_SPECS = 16
# SmolVLM's own processor writes the same text for an image, but needs a further package for videos.
_EQUIVALENT_PROCESSORS = {"SmolVLMProcessor": "Idefics3Processor"}


def read_image_spec(model_path: str, token_id: int, tokenizer_path: str | None = None) -> ImageSpec:
    """Reads the spec of a model's folder or Hugging Face name. Raises `SetupError` if it has none."""
    image_processors = importlib.import_module("transformers.models.auto.image_processing_auto")
    processors = importlib.import_module("transformers.models.auto.processing_auto")
    model_type = _read_json(model_path, "config.json").get("model_type", "")
    processor_config = _read_json(model_path, "processor_config.json")
    image_config = processor_config.get("image_processor") or _read_json(
        model_path, "preprocessor_config.json"
    )
    if not image_config:
        raise SetupError(f"{model_path!r} has no preprocessor_config.json, which images need")
    image_processor = image_config.get("image_processor_type") or ""
    image_processor = image_processor.removesuffix("Fast").removesuffix("Pil") + "Pil"
    names: Mapping[str, Any] = image_processors.IMAGE_PROCESSOR_MAPPING_NAMES
    if not any(image_processor in dict(each or {}).values() for each in names.values()):
        image_processor = dict(names.get(model_type) or {}).get("pil", "")
    processor = processor_config.get("processor_class") or image_config.get("processor_class")
    processor = processor or processors.PROCESSOR_MAPPING_NAMES.get(model_type)
    if not (processor and image_processor):
        raise SetupError(f"transformers has no PIL image processor for the model type {model_type!r}")
    return ImageSpec(
        token_id,
        _EQUIVALENT_PROCESSORS.get(processor, processor),
        {name: value for name, value in processor_config.items() if not isinstance(value, dict)},
        image_processor,
        image_config,
        _named_tokens(tokenizer_path or model_path),
    )


def encode_spec(spec: ImageSpec) -> bytes:
    """Returns bytes that are equal for equal specs."""
    return msgspec.json.encode(spec, order="deterministic")


def build_image_processor(spec: ImageSpec) -> Any:
    """Returns the model's image processor, which turns a PIL image into the encoder's inputs."""
    return _build_image_processor(encode_spec(spec))


def build_processor(spec: ImageSpec) -> Any:
    """Returns the model's processor, which also knows the text that stands for an image in a prompt.

    Its tokenizer knows only the special tokens, so the token ids that it returns mean nothing.
    """
    return _build_processor(encode_spec(spec))


def run_processor(
    spec: ImageSpec, image: Image.Image, options: Mapping[str, Any]
) -> tuple[dict[str, Any], str]:
    """Returns the encoder's inputs for one image, and the text that replaces the image's placeholder.

    Unlike a call of the image processor alone, this passes the arguments that some processors add.
    """
    processor = build_processor(spec)
    inputs = dict(
        processor(
            images=[image],
            text=[processor.image_token],
            return_text_replacement_offsets=True,
            images_kwargs=dict(options),
        )
    )
    ((replacement,),) = inputs.pop("text_replacement_offsets")
    for name in ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"):
        inputs.pop(name, None)
    return inputs, replacement["replacement"]


@functools.lru_cache(_MAX_CACHED_SPECS)
def _build_image_processor(encoded_spec: bytes) -> Any:
    spec = msgspec.json.decode(encoded_spec, type=ImageSpec)
    return _transformers_class(spec.image_processor, "ImageProcessorPil").from_dict(
        spec.image_processor_config
    )


@functools.lru_cache(_MAX_CACHED_SPECS)
def _build_processor(encoded_spec: bytes) -> Any:
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    spec = msgspec.json.decode(encoded_spec, type=ImageSpec)
    if spec.processor == "PixtralProcessor":
        return PixtralProcessor(_build_image_processor(encoded_spec), spec.processor_config)
    base = _transformers_class(spec.processor, "Processor")
    # A processor checks the classes of its parts, and would refuse None for the parts that images do not use.
    unchecked = type(base.__name__, (base,), {"check_argument_for_proper_class": lambda *_: None})
    tokenizer_class: Any = PreTrainedTokenizerFast
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unknown>": 0}, "<unknown>"))
    tokenizer = tokenizer_class(tokenizer_object=backend, **{"pad_token": "<unknown>", **spec.special_tokens})
    arguments = dict.fromkeys(base.get_attributes()) | {
        "image_processor": copy.copy(_build_image_processor(encoded_spec)),
        "tokenizer": tokenizer,
    }
    parameters = inspect.signature(base.__init__).parameters
    config = {name: value for name, value in spec.processor_config.items() if name in parameters}
    processor = unchecked(**config | arguments)
    tokenizer.add_tokens([processor.image_token], special_tokens=True)
    processor.image_token_id = tokenizer.convert_tokens_to_ids(processor.image_token)
    return processor


def _transformers_class(name: str, suffix: str) -> Any:
    """Returns a class of transformers. The name may come from a worker, so it must be of the right kind."""
    transformers = importlib.import_module("transformers")
    if not (name.endswith(suffix) and hasattr(transformers, name)):
        raise SetupError(f"transformers {transformers.__version__} has no {name[:100]!r}")
    return getattr(transformers, name)


def _named_tokens(tokenizer_path: str) -> dict[str, str]:
    """Returns the tokens that a tokenizer has as attributes. Its files have held them in several places."""
    config = _read_json(tokenizer_path, "special_tokens_map.json") | _read_json(
        tokenizer_path, "tokenizer_config.json"
    )
    for name in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(config.get(name), dict):
            config |= config[name]
    tokens = {name: each.get("content") if isinstance(each, dict) else each for name, each in config.items()}
    return {
        name: token for name, token in tokens.items() if name.endswith("_token") and isinstance(token, str)
    }


def _read_json(path: str, name: str) -> dict[str, Any]:
    """Returns the object in one of a model's files, or an empty one if there is no such file."""
    from transformers.utils.hub import cached_file

    try:
        if (found := cached_file(path, name, _raise_exceptions_for_missing_entries=False)) is None:
            return {}
        with open(found, encoding="utf-8-sig") as file:
            return dict(json.load(file))
    except (OSError, ValueError, TypeError) as error:
        raise SetupError(f"cannot read {name} of {path!r}: {error}") from None
