"""Image files, the parts that carry them in each API, and a Qwen-style image model for fake engines."""

import base64
import io
import struct
import zlib

from PIL import Image

from twostroke.common.protocol.images import ImageSpec

from .chat_tokenizer import write_chat_tokenizer
from .real_templates import template_file
from .tiny_models import VOCAB_SIZE

TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>")
START, END, PAD = range(VOCAB_SIZE - len(TOKENS), VOCAB_SIZE)
# A token covers 32 by 32 pixels.
PIXELS = {"patch_size": 16, "size": {"shortest_edge": 32 * 32, "longest_edge": 1024 * 1024}}
SPEC = ImageSpec(PAD, "Qwen3VLProcessor", {}, "Qwen2VLImageProcessorPil", PIXELS)


def write_image_tokenizer(folder):
    """Saves the tiny tokenizer with Qwen3-VL's image tokens and chat template."""
    write_chat_tokenizer(folder, TOKENS)
    (folder / "chat_template.jinja").write_text(template_file("qwen3_vl"))
    return str(folder)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def plain_image(width=64, height=64, colour="red", kind="PNG"):
    return saved(Image.new("RGB", (width, height), colour), kind)


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_claiming(width, height):
    """Returns a small PNG file whose header claims this size."""
    file = plain_image()
    return file[:8] + png_chunk(b"IHDR", struct.pack(">II", width, height) + file[24:29]) + file[33:]


def in_base64(file):
    return base64.b64encode(file).decode()


def data_url(file, mime_type="image/png"):
    return f"data:{mime_type};base64,{in_base64(file)}"


def _url(image):
    return data_url(image) if isinstance(image, bytes) else image


def chat_parts(*parts, **image_fields):
    """A part is a text, an image file, or a list that holds a URL."""
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {
            "type": "image_url",
            "image_url": {"url": _url(part[0] if type(part) is list else part), **image_fields},
        }
        for part in parts
    ]


def responses_parts(*parts):
    return [
        {"type": "input_text", "text": part}
        if isinstance(part, str)
        else {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
        for part in parts
    ]


def messages_parts(*parts):
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": in_base64(part)},
        }
        for part in parts
    ]


def chat_with(*parts, **image_fields):
    return {"messages": [{"role": "user", "content": chat_parts(*parts, **image_fields)}], "max_tokens": 2}
