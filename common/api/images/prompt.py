"""Tokenises a prompt that has images, so that it has the same tokens as transformers' processor gives.

The prompt's text has a marker for each image (see `sources.py`). This module replaces each marker by the
model's text for that image, and finds the span of its image tokens. A user's text may hold the image token
too. It then lies outside every span, and is an ordinary token, as it is in a request without images.
"""

import hashlib
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from ...errors import SetupError
from ...images.decoding import ImageError, Size
from ...images.layouts import ImageLayout, Options, image_layout
from ...protocol.images import PromptImage
from ..backend import ServedModel
from ..errors import ApiError, PromptTooLongError
from ..inputs.prompt import TokenizeOptions, tokenize_prompt, truncated_tokens, within_text_limit
from .sources import MARKER_EDGE, MARKERS, RequestImages

MAX_IMAGE_TOKENS = 2**21  # in one request; it bounds the work for prompts that are counted or refused
_OPTIONS_PARAM = "mm_processor_kwargs"


class Tokenized(NamedTuple):
    """A prompt's token ids, and its images."""

    tokens: list[int]
    images: tuple[PromptImage, ...] = ()


class _Placed(NamedTuple):
    """An image, with the model's text for it. Each run of image tokens in that text is cut down to one."""

    image: PromptImage  # has no span yet
    text: str
    run_lengths: list[int]


def layout_of(model: ServedModel) -> ImageLayout:
    """Returns how the model lays out images. Raises an `ApiError` if it takes none."""
    if model.images is None:
        raise ApiError(400, f"the model {model.name!r} takes no images")
    try:
        return image_layout(model.images)
    except SetupError as error:
        advice = "install the workers' version of transformers on the router"
        raise ApiError(503, f"the model's image processor cannot be built: {error}; {advice}") from None


def tokenize_with_images(
    images: RequestImages,
    model: ServedModel,
    text: str,
    param: str,
    options: TokenizeOptions,
    *,
    must_fit: bool = True,
) -> Tokenized:
    """Tokenises a text with markers. Unless `must_fit`, the result may exceed the context length."""
    if not (images.by_marker and MARKER_EDGE in text):
        return Tokenized(_tokenize_text(model, text, param, options, must_fit))
    pieces = MARKERS.split(text)
    placed = _place(images, model, pieces[1::2], param)
    pieces[1::2] = [each.text for each in placed]
    text = within_text_limit(model, "".join(pieces), param)
    tokens = model.tokenizer.encode(text, add_special_tokens=options.add_special_tokens)
    num_before = [piece.count(_image_token(model)) for piece in pieces[::2]]
    return _fitted(model, _expand_runs(model, tokens, placed, num_before, param), param, options, must_fit)


def insert_images(
    images: RequestImages, model: ServedModel, prompt: str | list[int], markers: Sequence[str], param: str
) -> Tokenized:
    """Tokenises a prompt in which the client has written the model's placeholder for each image.

    Token ids may also have each image's tokens already, as transformers' processor returns them.
    """
    placeholder, options = layout_of(model).placeholder, TokenizeOptions()
    if isinstance(prompt, str):
        _check_placeholders(prompt.count(placeholder), len(markers), placeholder, param)
        pieces = zip(prompt.split(placeholder), [*markers, ""], strict=True)
        return tokenize_with_images(images, model, "".join(itertools.chain(*pieces)), param, options)
    assert model.images
    image_token, placed = model.images.token_id, _place(images, model, markers, param)
    if prompt.count(image_token) == sum(sum(each.run_lengths) for each in placed):
        placed = [each._replace(run_lengths=[1] * sum(each.run_lengths)) for each in placed]
        tokens, num_before = prompt, [0] * (len(placed) + 1)
    else:
        positions = _positions_of(prompt, model.tokenizer.added_tokens.get(placeholder))
        _check_placeholders(len(positions), len(markers), placeholder, param)
        pieces_of_ids = [
            prompt[start + 1 : end] for start, end in itertools.pairwise([-1, *positions, len(prompt)])
        ]
        tokens, num_before = [*pieces_of_ids[0]], [piece.count(image_token) for piece in pieces_of_ids]
        for each, piece in zip(placed, pieces_of_ids[1:], strict=True):
            tokens += model.tokenizer.encode(each.text, add_special_tokens=False) + piece
    return _fitted(model, _expand_runs(model, tokens, placed, num_before, param), param, options, True)


def _place(images: RequestImages, model: ServedModel, markers: Sequence[str], param: str) -> list[_Placed]:
    layout, token = layout_of(model), _image_token(model)
    requested, runs = _checked_options(images, layout), re.compile(f"(?:{re.escape(token)})++")
    placed, num_tokens = [], 0
    for marker in markers:
        source, data, size, digest = images.by_marker[marker]
        try:
            options = layout.options(requested, source.detail == "low")
            text, grid = layout.expand(Size(*size), options)
        except ImageError as error:
            raise source.error(error) from None
        if not (run_lengths := [len(run) // len(token) for run in runs.findall(text)]):
            raise source.error("the model's image processor gives this image no tokens")
        if (num_tokens := num_tokens + sum(run_lengths)) > MAX_IMAGE_TOKENS:
            message = f"the prompt is too long: its images have over {MAX_IMAGE_TOKENS} tokens"
            raise PromptTooLongError(message, param, num_tokens, model.context_length, False)
        identity = hashlib.sha256(layout.digest + digest + msgspec.json.encode(options, order="sorted"))
        image = PromptImage(0, 1, identity.digest(), grid, options, source.name, data)
        placed.append(_Placed(image, runs.sub(lambda _: token, text), run_lengths))
    return placed


def _checked_options(images: RequestImages, layout: ImageLayout) -> Options:
    options = {}
    for name, value in images.processor_options.items():
        param = f"{_OPTIONS_PARAM}.{name[:200]}"
        if name not in layout.option_types:
            known = ", ".join(layout.option_types) or "none"
            raise ApiError(400, f"`{param}` is not supported; this model's options are: {known}", param)
        try:
            if value is not None:
                options[name] = msgspec.to_builtins(msgspec.convert(value, layout.option_types[name]))
        except msgspec.ValidationError as error:
            raise ApiError(400, f"`{param}` is invalid: {str(error)[:200]}", param) from None
    return options


def _tokenize_text(
    model: ServedModel, text: str, param: str, options: TokenizeOptions, must_fit: bool
) -> list[int]:
    if must_fit:
        return tokenize_prompt(model, text, param, options)
    if options.truncate_prompt_tokens is not None:
        return truncated_tokens(model, text, param, options)
    text = within_text_limit(model, text, param)
    return model.tokenizer.encode(text, add_special_tokens=options.add_special_tokens)


def _image_token(model: ServedModel) -> str:
    assert model.images
    return model.tokenizer.vocabulary_entry(model.images.token_id)


def _check_placeholders(found: int, num_images: int, placeholder: str, param: str) -> None:
    if found != num_images:
        cause = f"`{param}` has the image placeholder {placeholder} {found} times"
        raise ApiError(400, f"{cause}, and `image_data` has {num_images} images for it", param)


def _positions_of(tokens: list[int], wanted: int | None) -> list[int]:
    return [position for position, token in enumerate(tokens) if token == wanted]


def _expand_runs(
    model: ServedModel, tokens: list[int], placed: Sequence[_Placed], num_before: Sequence[int], param: str
) -> Tokenized:
    """Restores the runs of image tokens, and gives each image its span.

    `num_before` counts the image tokens in the text before each image, and then those after the last.
    """
    assert model.images
    image_token = model.images.token_id
    positions = _positions_of(tokens, image_token)
    if len(positions) != sum(num_before) + sum(len(each.run_lengths) for each in placed):
        cause = f"the model's tokenizer does not read {_image_token(model)} as its image token {image_token}"
        raise ApiError(400, f"`{param}` cannot have images, because {cause}", param)
    expanded: list[int] = []
    images, copied, index = [], 0, 0
    for each, num_plain in zip(placed, num_before, strict=False):
        index += num_plain
        offset = len(expanded) + positions[index] - copied
        for length in each.run_lengths:
            expanded += tokens[copied : positions[index]] + [image_token] * length
            copied, index = positions[index] + 1, index + 1
        images.append(msgspec.structs.replace(each.image, offset=offset, length=len(expanded) - offset))
    return Tokenized(expanded + tokens[copied:], tuple(images))


def _fitted(
    model: ServedModel, prompt: Tokenized, param: str, options: TokenizeOptions, must_fit: bool
) -> Tokenized:
    """Applies the context length and any truncation, which may drop whole images but cannot cut one."""
    tokens, num_dropped = prompt.tokens, 0
    if options.truncate_prompt_tokens is not None:
        tokens = truncated_tokens(model, tokens, param, options)
        num_dropped = len(prompt.tokens) - len(tokens) if options.truncation_side == "left" else 0
    if must_fit:
        tokens = tokenize_prompt(model, tokens, param, TokenizeOptions())
    images = []
    for image in prompt.images:
        start, end = image.offset - num_dropped, image.end - num_dropped
        if start >= 0 and end <= len(tokens):
            images.append(msgspec.structs.replace(image, offset=start))
        elif end > 0 and start < len(tokens):
            cause = f"truncating its {len(prompt.tokens)} tokens to {len(tokens)} would cut this image"
            raise ApiError(400, f"{image.name}: the prompt is too long, and {cause}", param)
    return Tokenized(tokens, tuple(images))
