"""The limits on a request's images, and on the memory that the images of all requests hold."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.models.image_inputs import chat_with, plain_image, png_claiming
from support.servers.fake_servers import next_submit
from support.servers.processes import wait_until
from support.servers.replies import assert_error
from twostroke.common.api.errors import ApiError
from twostroke.common.api.http import json_decoding, long_strings
from twostroke.common.api.http.body_budget import MAX_TEXT_BODY_BYTES
from twostroke.common.api.images import fetching, loading
from twostroke.common.net.zmq_sockets import MAX_MESSAGE_BYTES

CHAT, MIB = "/v1/chat/completions", 2**20


def file_of(num_bytes, colour="red"):
    return plain_image(colour=colour, kind="JPEG").ljust(num_bytes, b"\x01")


def test_photos_may_exceed_the_limit_on_text_the_budget_for_bodies_and_one_message(image_front):
    files = [file_of(MAX_MESSAGE_BYTES // 3 + MIB, colour) for colour in ("red", "green", "blue")]
    submit = image_front.submitted(chat_with("Three photos \N{CAMERA}", *files))
    assert [image.data == file for image, file in zip(submit.images, files, strict=True)] == [True] * 3


def test_text_that_looks_like_base64_has_the_limit_on_text(image_front):
    refused = image_front.router.post(CHAT, chat_with(plain_image(), "A" * MAX_TEXT_BODY_BYTES))
    assert_error(refused, 413, f"{MAX_TEXT_BODY_BYTES} bytes, apart from its images")


def test_the_limits_name_the_first_image_beyond_them(start_image_front, monkeypatch):
    monkeypatch.setattr(fetching, "MAX_IMAGE_BYTES", 3000)
    monkeypatch.setattr(loading, "MAX_REQUEST_IMAGE_BYTES", 5000)
    with start_image_front(max_images_per_request=9) as front:
        for files, cause in (
            ([plain_image()] * 10, "has 10 images, and the limit is 9"),
            ([png_claiming(8192, 8192)] * 9, "limit of 536870912 pixels"),
            ([plain_image(), file_of(3001)], "limit of 3000 bytes"),
            ([file_of(2000)] * 3, "limit of 5000 bytes"),
        ):
            refused = front.router.post(CHAT, chat_with(*files))
            assert_error(refused, 400, cause, f"messages[0].content[{len(files) - 1}]")


def test_the_images_of_open_requests_share_a_bounded_memory(start_image_front):
    body = chat_with(file_of(300_000))  # it holds 700 kB, as a file and as base64
    with start_image_front(image_memory_mb=1) as front:
        assert_error(front.router.post(CHAT, chat_with(file_of(500_000))), 413, "--image-memory-mb")
        front.decode.engine.script = None
        with front.router.begin(CHAT, body):
            next_submit(front.decode.engine)
            assert_error(front.router.post(CHAT, body), 429, "--image-memory-mb")
        front.decode.engine.script = [64]
        wait_until(lambda: front.router.post(CHAT, body)[0] == 200, what="the memory to be freed")


TEXTS = st.text('Ab/\\"\n ,:]é', max_size=12)
VALUES = st.recursive(
    TEXTS | st.floats(0, 9), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=8
)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(VALUES, st.booleans(), st.integers(0, 300))
def test_lifting_long_strings_changes_neither_a_value_nor_an_error(value, is_ascii, damaged_at):
    text = json.dumps({"field": value}, ensure_ascii=is_ascii)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(long_strings, "_STRIDE", 2)
        patch.setattr(long_strings, "_SLICE_BYTES", 7)
        patch.setattr(json_decoding, "LARGE_BODY_BYTES", 0)
        for body in (text, text[:damaged_at] + text[damaged_at + 1 :]):
            try:
                expected = json.loads(body)
            except ValueError:
                with pytest.raises(ApiError, match="not valid JSON"):
                    json_decoding.JsonBudget().parse_body(body.encode())
            else:
                assert json_decoding.JsonBudget().parse_body(body.encode()) == expected
