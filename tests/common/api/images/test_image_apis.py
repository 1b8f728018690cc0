"""Every API turns its image parts into the same prompt, with a span and a hash for each image."""

import base64
import json
import logging
from urllib.parse import quote

import pytest

from support.models.image_inputs import (
    END,
    PAD,
    START,
    chat_parts,
    chat_with,
    data_url,
    in_base64,
    messages_parts,
    plain_image,
    png_claiming,
    responses_parts,
)
from support.servers.fake_servers import next_submit
from support.servers.replies import assert_error
from twostroke.common.api.images import loading
from twostroke.common.config.telemetry import TelemetrySettings

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
WIDE, TALL = plain_image(96, 64), plain_image(32, 128, "blue", "JPEG")  # 6 and 4 tokens
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
FIRST_PART = "messages[0].content[0]"


def spans(submit):
    """Returns each image's length and file, after checking that its span is a whole run of image tokens."""
    for image in submit.images:
        assert submit.prompt[image.offset - 1 : image.end + 1] == [START, *[PAD] * image.length, END]
    return [(image.length, image.data) for image in submit.images]


def identity(submit):
    return submit.prompt, [(image.offset, image.hash) for image in submit.images]


def test_a_chat_has_the_processors_tokens_and_usage_counts_them(image_front):
    body = chat_with("Compare", WIDE, TALL, "these.")
    submit = image_front.submitted(body)
    wide, tall = (IMAGE.replace("<|image_pad|>", "<|image_pad|>" * count) for count in (6, 4))
    text = f"<|im_start|>user\nCompare{wide}{tall}these.<|im_end|>\n<|im_start|>assistant\n"
    assert submit.prompt == image_front.tokenizer.encode(text, add_special_tokens=False)
    assert spans(submit) == [(6, WIDE), (4, TALL)]
    assert [image.grid for image in submit.images] == [(2, 3), (4, 1)]
    assert image_front.router.post(CHAT, body)[1]["usage"]["prompt_tokens"] == len(submit.prompt)
    assert image_front.router.post("/tokenize", body)[1]["tokens"] == submit.prompt


def test_all_apis_agree_on_images_in_turns_and_tool_results(image_front):
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    chat = [
        {"role": "user", "content": chat_parts(WIDE, "What now?")},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": chat_parts("The screen:", TALL)},
    ]
    items = [
        {"role": "user", "content": responses_parts(WIDE, "What now?")},
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": responses_parts("The screen:", TALL)},
    ]
    result = {"type": "tool_result", "tool_use_id": "c", "content": messages_parts("The screen:", TALL)}
    messages = [
        {"role": "user", "content": messages_parts(WIDE, "What now?")},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
        {"role": "user", "content": [result]},
    ]
    expected = image_front.submitted({"messages": chat, "max_tokens": 1})
    assert spans(expected) == [(6, WIDE), (4, TALL)]
    for path, counter, body in (
        (RESPONSES, "input_tokens", {"input": items, "max_output_tokens": 1}),
        (MESSAGES, "count_tokens", {"messages": messages, "max_tokens": 1}),
    ):
        assert identity(image_front.submitted(body, path)) == identity(expected)
        assert image_front.router.post(f"{path}/{counter}", body)[1]["input_tokens"] == len(expected.prompt)


@pytest.mark.parametrize("mini_lb", [False, True])
def test_a_stored_response_keeps_its_images(start_image_front, mini_lb):
    with start_image_front(mini_lb) as front:
        question = {"role": "user", "content": responses_parts(WIDE, "What is it?")}
        first = front.router.post(RESPONSES, {"input": [question], "max_output_tokens": 1})[1]
        listed = front.router.call("GET", f"{RESPONSES}/{first['id']}/input_items")[1]
        assert listed["data"][0]["content"] == question["content"]
        body = {"input": [{"role": "user", "content": responses_parts(TALL)}], "max_output_tokens": 1}
        next_submit(front.prefill.engine)
        submit = front.submitted(body | {"previous_response_id": first["id"]}, RESPONSES)
        assert spans(submit) == [(6, WIDE), (4, TALL)]
        # Behind a proxy, the decode worker has the request itself, and keeps the files in case it recomputes.
        on_decode = front.decode.engine.submits[-1]
        assert identity(on_decode) == identity(submit)
        assert spans(on_decode) == (spans(submit) if mini_lb else [(6, None), (4, None)])


def test_automatic_truncation_drops_old_turns_with_their_images(image_front):
    large = plain_image(1024, 1024)
    turns = [{"role": "user", "content": responses_parts(large)}] * 5
    body = {"input": turns, "truncation": "auto", "max_output_tokens": 1, "store": False}
    assert spans(image_front.submitted(body, RESPONSES)) == [(1024, large)] * 3


def test_generate_takes_text_or_ids_with_placeholders_or_with_image_tokens(image_front):
    text, encode = f"A{IMAGE}B{IMAGE}", image_front.tokenizer.encode
    more = {
        "image_data": [data_url(WIDE), {"url": in_base64(TALL)}],
        "sampling_params": {"max_new_tokens": 1},
    }
    submit = image_front.submitted({"text": text, **more}, "/generate")
    assert spans(submit) == [(6, WIDE), (4, TALL)]
    for ids in (encode(text), submit.prompt):
        assert identity(image_front.submitted({"input_ids": ids, **more}, "/generate")) == identity(submit)
    refused = image_front.router.post("/generate", {"text": IMAGE, **more})
    assert_error(refused, 400, "<|image_pad|> 1 times, and `image_data` has 2 images", "text")


@pytest.mark.parametrize(
    ("image_data", "texts", "expected"),
    [
        (data_url(WIDE), [IMAGE, IMAGE], [[WIDE], [WIDE]]),
        ([data_url(WIDE), None, [data_url(TALL)] * 2], [IMAGE, "Hi", 2 * IMAGE], [[WIDE], [], [TALL, TALL]]),
    ],
    ids=["shared", "one entry each"],
)
def test_a_batch_divides_its_images_among_its_prompts(image_front, image_data, texts, expected):
    seen, engine = len(image_front.prefill.engine.submits), image_front.prefill.engine
    body = {"text": texts, "image_data": image_data, "sampling_params": {"max_new_tokens": 1}}
    image_front.submitted(body, "/generate")
    submits = [next_submit(engine, seen + index) for index in range(len(texts))]
    assert [[image.data for image in submit.images] for submit in submits] == expected


def test_an_image_token_in_a_users_text_belongs_to_no_image(image_front):
    tool = {"type": "function", "function": {"name": "f", "description": "Writes <|image_pad|>."}}
    body = chat_with("<|image_pad|> is a token", WIDE, "<|image_pad|>") | {
        "tools": [tool],
        "tool_choice": "auto",
    }
    submit = image_front.submitted(body)
    assert spans(submit) == [(6, WIDE)] and submit.prompt.count(PAD) == 6 + 3


def test_detail_and_processor_options_change_the_tokens_and_the_hash(image_front):
    large = plain_image(1024, 1024)
    bodies = [chat_with(large, detail=detail) for detail in ("auto", "high", "low")]
    bodies.append(chat_with(large) | {"mm_processor_kwargs": {"max_pixels": 128 * 128}})
    images = [image_front.submitted(body).images[0] for body in bodies]
    assert [image.length for image in images] == [1024, 1024, 256, 16]
    assert images[0].hash == images[1].hash and len({image.hash for image in images}) == 3
    assert images[3].options == {"size": {"shortest_edge": 1024, "longest_edge": 128 * 128}}
    for options, cause in (({"fps": 2}, "options are: min_pixels"), ({"max_pixels": 0}, "invalid")):
        refused = image_front.router.post(CHAT, chat_with(WIDE) | {"mm_processor_kwargs": options})
        assert_error(refused, 400, cause, f"mm_processor_kwargs.{next(iter(options))}")


def test_truncation_may_drop_an_image_but_not_cut_it(image_front):
    body = chat_with(WIDE, "and", TALL)
    whole = image_front.submitted(body)
    kept = len(whole.prompt) - whole.images[0].end
    assert spans(image_front.submitted(body | {"truncate_prompt_tokens": kept})) == [(4, TALL)]
    refused = image_front.router.post(CHAT, body | {"truncate_prompt_tokens": kept + 1})
    assert_error(refused, 400, f"`{FIRST_PART}`: the prompt is too long", "messages")
    assert_error(
        image_front.router.post(CHAT, chat_with(*[plain_image(1024, 1024)] * 4)), 400, "too long", "messages"
    )


FILE = TALL + b"\xfb\xff\xfe" * 3 + b"!"  # its base64 has both symbols
SPELLINGS = {
    "wrong MIME type": data_url(FILE, "application/octet-stream"),
    "no MIME type": data_url(FILE, ""),
    "capitals and a parameter": "DATA:image/JPEG;name=a.jpg;BASE64," + in_base64(FILE),
    "line breaks": "data:image/jpeg;base64," + base64.encodebytes(FILE).decode().replace("\n", "\r\n"),
    "spaces around": f" {data_url(FILE)} \n",
    "no padding": data_url(FILE).rstrip("="),
    "URL-safe": "data:image/jpeg;base64," + base64.urlsafe_b64encode(FILE).decode(),
    "escapes": "data:image/jpeg;base64," + quote(in_base64(FILE), safe=""),
    "bare": in_base64(FILE),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_base64_is_read_as_clients_write_it(image_front, monkeypatch, name):
    monkeypatch.setattr(loading, "_SLICE_CHARS", 7)
    assert spans(image_front.submitted(chat_with([SPELLINGS[name]]))) == [(4, FILE)]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (data_url(png_claiming(32_000, 32_000)), "more than the limit of 67108864 pixels"),
        (data_url(plain_image(1, 300)), "refuses 1 by 300 pixels"),
        (data_url(b"\0\0\0\x18ftypmp42"), "is a video"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/png;base64,b'AAAA'", "not valid base64"),
        ("data:image/png;base64,", "empty"),
        ("data:image/svg+xml,<svg/>", "'image/svg+xml'"),
        ("data:image/png", "must have the form"),
        ("s3://bucket/cat.png", "scheme is 's3'"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_image_is_a_400_that_says_which(image_front, url, cause):
    refused = image_front.router.post(CHAT, chat_with(WIDE, "and", [url]))
    assert_error(refused, 400, cause, "messages[0].content[2]")
    assert refused[1]["message"].startswith("`messages[0].content[2]`: ")


@pytest.mark.parametrize(
    ("path", "part", "cause"),
    [
        (CHAT, {"type": "input_audio", "input_audio": {}}, '"input_audio", which is not supported'),
        (CHAT, {"type": "video_url", "video_url": {}}, '"video_url", which is not supported'),
        (CHAT, chat_parts(WIDE, detail="finest")[0], "image_url.detail` is invalid"),
        (RESPONSES, {"type": "input_image", "file_id": "file_1"}, "file_id` is not supported"),
        (MESSAGES, {"type": "image", "source": {"type": "file"}}, "Could not process image: "),
        (
            MESSAGES,
            messages_parts(b"no image")[0],
            f"Could not process image: `{FIRST_PART}`: the file is not",
        ),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(image_front, path, part, cause):
    messages = [{"role": "user", "content": [part]}]
    body = {"input": messages} if path == RESPONSES else {"messages": messages, "max_tokens": 1}
    status, reply = image_front.router.post(path, body)
    assert status == 400 and cause in reply["error"]["message"]


def test_a_model_without_a_vision_tower_refuses_images(front):
    assert_error(
        front.router.post(CHAT, chat_with(WIDE)), 400, "the model 'tiny' takes no images", FIRST_PART
    )


def test_the_log_holds_no_image(start_image_front, caplog):
    caplog.set_level(logging.DEBUG, "twostroke")
    with start_image_front(router_settings={"telemetry": TelemetrySettings(log_requests=True)}) as front:
        front.submitted(chat_with(WIDE))
        front.router.post(CHAT, chat_with(WIDE[:30]))
    logged = json.dumps([[record.getMessage(), getattr(record, "fields", None)] for record in caplog.records])
    assert logged.count("request ended") == 2 and in_base64(WIDE)[:12] not in logged and "PNG" not in logged
