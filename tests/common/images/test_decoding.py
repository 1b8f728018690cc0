"""An image file decodes to what a viewer shows, at the size that its header gives, or is refused."""

import io
import struct
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from support.models.image_inputs import plain_image, png_chunk, png_claiming, saved
from twostroke.common.images import decoding
from twostroke.common.images.decoding import ImageError, decode_image, read_size

RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))


def halves(mode, left, right):
    image = Image.new(mode, (32, 16), left)
    image.paste(right, (16, 0, 32, 16))
    return image


def with_palette():
    image = halves("P", 0, 1)
    image.putpalette([*RED, *BLUE])
    return image


def sixteen_bits():
    return Image.fromarray(np.repeat(np.array([[0x4000, 0xC000]] * 16, np.uint16), 16, axis=1))


def profile_with_red_and_blue_exchanged():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    return profile.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))


COLOURS = halves("RGB", RED, BLUE)
ANIMATED = {"save_all": True, "append_images": [halves("RGB", GREEN, GREEN)]}
CLEAR_AND_HALF = halves("RGBA", (0, 0, 0, 0), (0, 0, 255, 128))
FILES = {
    "jpeg": (saved(COLOURS, "JPEG"), RED, BLUE),
    "progressive jpeg": (saved(COLOURS, "JPEG", progressive=True), RED, BLUE),
    "jpeg with two pictures": (saved(COLOURS, "MPO", **ANIMATED), RED, BLUE),
    "cmyk": (saved(COLOURS.convert("CMYK"), "JPEG"), RED, BLUE),
    "webp": (saved(COLOURS, "WEBP", lossless=True), RED, BLUE),
    "animated webp": (saved(COLOURS, "WEBP", lossless=True, **ANIMATED), RED, BLUE),
    "animated gif": (saved(COLOURS, "GIF", **ANIMATED), RED, BLUE),
    "animated png": (saved(COLOURS, **ANIMATED), RED, BLUE),
    "grey": (saved(halves("L", 64, 192)), (64,) * 3, (192,) * 3),
    "one bit": (saved(halves("1", 0, 1)), (0, 0, 0), WHITE),
    "16 bits": (saved(sixteen_bits()), (64,) * 3, (192,) * 3),
    "16 bits, transparent": (saved(sixteen_bits(), transparency=0x4000), WHITE, (192,) * 3),
    "palette": (saved(with_palette()), RED, BLUE),
    "palette, transparent": (saved(with_palette(), transparency=0), WHITE, BLUE),
    "gif, transparent": (saved(with_palette(), "GIF", transparency=1), RED, WHITE),
    "transparent colour": (saved(COLOURS, transparency=RED), WHITE, BLUE),
    "alpha": (saved(CLEAR_AND_HALF), WHITE, (127, 127, 255)),
    "alpha in webp": (saved(CLEAR_AND_HALF, "WEBP", lossless=True), WHITE, (127, 127, 255)),
    "grey with alpha": (saved(halves("LA", (0, 0), (64, 255))), WHITE, (64,) * 3),
    "colour profile": (saved(COLOURS, icc_profile=profile_with_red_and_blue_exchanged()), BLUE, RED),
    "colour profile with alpha": (
        saved(CLEAR_AND_HALF, icc_profile=profile_with_red_and_blue_exchanged()),
        WHITE,
        (255, 127, 127),
    ),
    "damaged colour profile": (saved(COLOURS, icc_profile=b"nonsense"), RED, BLUE),
    "damaged exif": (saved(COLOURS, "JPEG", exif=b"Exif\0\0nonsense"), RED, BLUE),
    "metadata and a video that look like scans": (
        saved(COLOURS, "JPEG", progressive=True, comment=b"\xff\xda" * 200) + b"\xff\xda" * 200,
        RED,
        BLUE,
    ),
    "trailing bytes": (saved(COLOURS, "JPEG") + b"a motion photo's video", RED, BLUE),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_colours_that_a_viewer_shows(name):
    file, left, right = FILES[name]
    image = decode_image(file)
    assert (image.mode, image.size, read_size(file)) == ("RGB", (32, 16), (32, 16))
    assert [*image.getpixel((4, 8)), *image.getpixel((28, 8))] == pytest.approx([*left, *right], abs=3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_an_image_is_turned_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(NOISE, kind, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    image = decode_image(file)
    assert image.tobytes() == expected.tobytes() and image.size == expected.size == read_size(file)


def test_reading_the_size_decodes_nothing():
    assert read_size(png_claiming(8000, 8000)) == (8000, 8000)


def gif_claiming(side):
    file = plain_image(kind="GIF")
    return file[:6] + struct.pack("<HH", side, side) + file[10:]


def jpeg_claiming(side):
    file = plain_image(kind="JPEG")
    at = file.index(b"\xff\xc0") + 5
    return file[:at] + struct.pack(">HH", side, side) + file[at + 4 :]


def jpeg_with_200_scans(between=b"", **options):
    """Each scan is empty, and names one of the three channels."""
    file = saved(NOISE, "JPEG", **options)
    return file[: file.index(b"\xff\xda")] + (b"\xff\xda\0\x08\x01\x01\0\0\x3f\0" + between) * 200


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (png_claiming(32_000, 32_000), "limit of 67108864 pixels"),
        (png_claiming(8193, 8192), "limit of 67108864 pixels"),
        (gif_claiming(32_000), "limit of 67108864 pixels"),
        (jpeg_claiming(32_000), "limit of 67108864 pixels"),
        (png_claiming(1, 2**20), "a side of 1048576 pixels"),
        (plain_image()[:33] + png_chunk(b"noOp", b"") * 2**16, "too many chunks"),
        (jpeg_with_200_scans(progressive=True), "limit of 128 scans"),
        (jpeg_with_200_scans(), "limit of 128 scans"),
        (jpeg_with_200_scans(b"\xff\xd0\xff\xfe\0\x04\xff\xd9"), "limit of 128 scans"),
        (plain_image()[:20], "damaged or incomplete"),
        (b"", "empty"),
        (b"some text", "not a PNG, JPEG, WebP or GIF"),
        (plain_image(kind="BMP"), "not a PNG, JPEG, WebP or GIF"),
        (plain_image(kind="TIFF"), "a TIFF image"),
        (b"\0\0\0\x18ftypheic", "a HEIC image"),
        (b"\0\0\0\x18ftypmp42", "a video"),
        (b"RIFF\0\0\0\0WAVEfmt ", "audio"),
        (b"\x1f\x8b\x08\0", "compressed with gzip"),
        (b"<!DOCTYPE html>", "a web page"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused(file, cause):
    for read in (read_size, decode_image):
        with pytest.raises(ImageError, match=cause):
            read(file)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_truncated_file_is_refused(kind):
    file = saved(NOISE, kind)
    with pytest.raises(ImageError, match="damaged or incomplete"):
        decode_image(file[: len(file) * 2 // 3])


def png_in_chunks_of(size):
    """Returns `NOISE` as a PNG file with many IDAT chunks, but without its IEND chunk."""
    file = saved(NOISE)
    data = file[file.index(b"IDAT") + 4 : -16]
    return file[:33] + b"".join(png_chunk(b"IDAT", data[at : at + size]) for at in range(0, len(data), size))


@pytest.mark.parametrize("block_bytes", [64, 250, 2**21])
@pytest.mark.parametrize("end", [png_chunk(b"IEND", b""), b"", b"\0\0", b"\xff" * 20], ids=len)
def test_a_png_in_many_chunks_is_decoded_whatever_follows_them(monkeypatch, block_bytes, end):
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", block_bytes)
    assert decode_image(png_in_chunks_of(100) + end).tobytes() == NOISE.tobytes()


def test_a_png_in_many_chunks_takes_one_call_of_the_decoder(monkeypatch):
    """After each call the thread must wait for the GIL, which the engine's loop holds."""
    decoders, get_decoder = [], Image._getdecoder

    def spy(*arguments):
        decoders.append(Mock(wraps=get_decoder(*arguments), pulls_fd=False))
        return decoders[-1]

    monkeypatch.setattr(Image, "_getdecoder", spy)
    decode_image(png_in_chunks_of(100))
    assert [decoder.decode.call_count for decoder in decoders] == [1]
