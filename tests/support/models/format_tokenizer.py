"""Makes tiny tokenizers that have the markers of every tool call format and every reasoning format."""

import json
import re
from pathlib import Path

from twostroke.common.api.reasoning_formats.registry import REASONING_FORMATS
from twostroke.common.api.tool_formats.registry import TOOL_FORMATS

from .chat_tokenizer import write_chat_tokenizer

# How a tokenizer holds the markers: as ordinary text, as added tokens, or as added tokens that are special.
MARKER_KINDS = ("text", "added", "special")
EOS_TEXT = "<eos>"
_MARKERS = [
    *(marker for each in (*TOOL_FORMATS.values(), *REASONING_FORMATS.values()) for marker in each.markers),
    *(marker for each in TOOL_FORMATS.values() for marker in each.end_of_turn),
]
# A marker such as `<|channel>thought` is a token and then text, and one such as `<function=` is only text.
# In `<｜DSML｜function_calls>`, the token is `｜DSML｜`.
_TOKEN = re.compile(r"｜DSML｜|<(?!/?｜DSML)[^<>]+>|\[.+\]")
TOKENS = sorted({token for marker in _MARKERS for token in _TOKEN.findall(marker)})
_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call | tojson }}{% endfor %}/{% endfor %}"
    "{% if add_generation_prompt %}Go:{{ prefill }}{% endif %}"
)


def write_format_tokenizer(folder, kind):
    """Saves the tokenizer. Its chat template ends each prompt with the variable `prefill`.

    The tiny tokenizer's BOS and EOS tokens get other names, because Harmony has markers with theirs.
    """
    placeholders = [f"<{index}>" for index in range(len(TOKENS))]
    write_chat_tokenizer(folder, placeholders)
    names = {"<|start|>": "<bos>", "<|end|>": EOS_TEXT}
    if kind != "text":
        names |= dict(zip(placeholders, TOKENS, strict=True))
    for path in Path(folder).glob("*token*.json"):
        text = re.sub(
            r'"(<[^"]+>)"', lambda match: json.dumps(names.get(match[1], match[1])), path.read_text()
        )
        content = json.loads(text)
        for token in content.get("added_tokens", ()):
            token["special"] = kind == "special" or token["content"] not in TOKENS
        path.write_text(json.dumps(content))
    (Path(folder) / "chat_template.jinja").write_text(_TEMPLATE)
    return str(folder)
