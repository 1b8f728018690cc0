"""The structs that describe images on the wire: a model's image processor, and the images of a prompt.

An image travels as the file that the client gave. The API reads only its header, and the engine that runs the
vision encoder decodes it. `image_files.py` moves the files over the token socket.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct

MAX_IMAGES = 256  # in one request
MAX_IMAGE_BYTES = 30 * 2**20  # a file must fit in one message on the token socket

ImageHash = Annotated[bytes, Meta(min_length=32, max_length=32)]
_Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]


class ImageSpec(Struct, frozen=True):
    """How a model turns images into tokens, as part of `WorkerInfo`.

    It holds the model's processor files, so a router builds the same processor without reading any file.
    """

    token_id: int  # the image token, whose embedding is replaced by a row of the encoder's output
    processor: str  # a class of transformers, such as "Qwen3VLProcessor"
    processor_config: dict[str, Any]
    image_processor: str  # a class of transformers' PIL back end, such as "Qwen2VLImageProcessorPil"
    image_processor_config: dict[str, Any]
    special_tokens: dict[str, str] = {}  # the tokenizer's named tokens, such as `boi_token`


class PromptImage(Struct, frozen=True, omit_defaults=True):
    """One image of a prompt, as part of `Submit`.

    It spans the positions from its first image token to its last. Some processors put text tokens between an
    image's tiles. The encoder's rows go, in order, to the positions of the span that hold the image token.
    """

    offset: _Count
    length: Annotated[int, Meta(ge=1, le=2**31 - 1)]
    hash: ImageHash  # covers the file, the options and the `ImageSpec`, so it identifies the encoder's output
    grid: tuple[_Count, _Count] = (0, 0)  # the rows and columns of image tokens, for a model with M-RoPE
    options: dict[str, Any] = {}  # keyword arguments for the call of the image processor
    name: Annotated[str, Meta(max_length=512)] = "the image"  # the client's field, for error messages
    data: bytes | None = None  # the file; a decode worker gets it only if it must recompute the prompt

    @property
    def end(self) -> int:
        return self.offset + self.length


class ImageFile(Struct, frozen=True, tag=True):
    """Client to engine: the `data` of the images with this hash, in the `Submit`s before the next `Ping`."""

    hash: ImageHash
    data: bytes
