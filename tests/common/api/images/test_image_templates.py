"""Images keep their places in the publishers' own chat templates, even where a template would drop them."""

import json

import pytest
from msgspec.structs import replace

from support.models.chat_tokenizer import write_chat_tokenizer
from support.models.image_inputs import SPEC
from support.models.real_templates import real_template, template_file
from support.models.sentencepiece_tokenizers import pretrained_sentencepiece
from twostroke.common.api.backend import ServedModel
from twostroke.common.api.conversation.messages import Conversation, Message, ToolCall
from twostroke.common.api.conversation.turn import render_prompt
from twostroke.common.api.errors import ApiError
from twostroke.common.api.images.sources import MARKERS, RequestImages, marker
from twostroke.common.api.text.tokenizer import Tokenizer, load_tokenizer
from twostroke.common.config.api import ApiOptions

PRETRAINED = pretrained_sentencepiece()
PRETRAINED.bos_token, PRETRAINED.eos_token = "<s>", "</s>"
TOKENIZER = Tokenizer(PRETRAINED)
TEMPLATES = {  # the source and the placeholder
    "qwen2.5-vl": (template_file("qwen2_5_vl"), "<|image_pad|>"),
    "qwen3-vl": (template_file("qwen3_vl"), "<|image_pad|>"),
    "qwen3.5": (real_template("qwen3.5"), "<|image_pad|>"),
    "gemma3": (real_template("gemma3"), "<start_of_image>"),
    "gemma4": (real_template("gemma4"), "<|image|>"),
    "smolvlm": (template_file("smolvlm"), "<image>"),
    "idefics3": (template_file("idefics3"), "<image>"),
    "llava-next": (template_file("llava_next"), "<image>"),
}
IMAGES = [marker(number) for number in range(6)]


def render(source, placeholder, messages):
    spec, options = (
        replace(SPEC, special_tokens={"image_token": placeholder}),
        ApiOptions(chat_template=source),
    )
    model = ServedModel("model", TOKENIZER, 1000, 2**20, frozenset(), options, images=spec)
    images = RequestImages(by_marker=dict.fromkeys(IMAGES))
    return render_prompt(Conversation(messages=messages, images=images), model)


def parts(*texts):
    return [{"type": "text", "text": text} if text else {"type": "image"} for text in texts]


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_users_images_render_as_in_transformers(family):
    source, placeholder = TEMPLATES[family]
    a, b, c = IMAGES[:3]
    messages = [Message("user", f"{a}First"), Message("assistant", "Fine"), Message("user", f"Is{b}like{c}")]
    theirs = [
        {"role": "user", "content": parts(None, "First")},
        {"role": "assistant", "content": parts("Fine")},
        {"role": "user", "content": parts("Is", None, "like", None)},
    ]
    prompt = render(source, placeholder, messages)
    assert MARKERS.findall(prompt) == [a, b, c]
    assert MARKERS.sub(placeholder, prompt) == TOKENIZER.render_chat(theirs, template=source)


@pytest.mark.parametrize("family", TEMPLATES)
def test_images_in_every_role_reach_the_prompt_in_order(family):
    source, placeholder = TEMPLATES[family]
    calls = [ToolCall("look", {"at": placeholder}, name) for name in "xy"]
    messages = [
        Message("system", f"Our logo{IMAGES[0]}"),
        Message("user", f"{placeholder} is quoted{IMAGES[1]}"),
        Message("assistant", calls=calls),
        Message("tool", IMAGES[3], call_id="y"),
        Message("tool", f"Left{IMAGES[2]}", call_id="x"),
        Message("assistant", f"A sketch{IMAGES[4]}"),
        Message("user", IMAGES[5]),
    ]
    prompt = render(source, placeholder, messages)
    assert MARKERS.findall(prompt) == IMAGES and prompt.count(placeholder) == 3
    if family.startswith("qwen"):
        assert all(f"<|vision_start|>{each}<|vision_end|>" in prompt for each in IMAGES)


def test_a_template_that_knows_no_parts_gets_the_images_in_its_text():
    source = "{% for m in messages %}{{ m.role + ': ' + m.content }};{% endfor %}"
    assert render(source, "<image>", [Message("user", f"See{IMAGES[0]}")]) == f"user: See{IMAGES[0]};"


def test_a_template_that_loses_an_image_is_a_400():
    source = (
        "{% for m in messages %}{% set last = loop.last %}{% for part in m.content %}"
        "{{ '<image>' if part.type == 'image' and last else part.text }}{% endfor %}{% endfor %}"
    )
    messages = [
        Message("user", IMAGES[0]),
        Message("assistant", "Fine"),
        Message("user", f"<image>{IMAGES[1]}"),
    ]
    with pytest.raises(ApiError, match="cannot show every image"):
        render(source, "<image>", messages)


def test_a_template_in_the_processors_file_replaces_one_that_shows_no_images(tmp_path):
    write_chat_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    config = json.loads((path := tmp_path / "tokenizer_config.json").read_text())
    path.write_text(
        json.dumps(config | {"processor_class": "LlavaProcessor", "chat_template": "{{ messages }}"})
    )
    source, _ = TEMPLATES["llava-next"]
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": source}))
    assert load_tokenizer(str(tmp_path)).template_text == source
