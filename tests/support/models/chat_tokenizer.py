"""Extends the tiny tokenizer with Qwen3-style tokens and a template for reasoning and tool calls."""

import json
from pathlib import Path

from .tiny_models import VOCAB_SIZE, write_tokenizer

MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
THINK, END_THINK, CALL, END_CALL = range(VOCAB_SIZE - len(MARKERS), VOCAB_SIZE)
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}{{ m.tool_call_id }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if thinking == 'on' %}<think>{% elif thinking != 'free' %}<think></think>{% endif %}{% endif %}"
)


def write_chat_tokenizer(folder, markers=MARKERS):
    """Saves the tokenizer with the markers in place of its last tokens.

    The markers are special tokens, so the API would skip them unless it keeps them on purpose.
    """
    write_tokenizer(folder)
    path = Path(folder) / "tokenizer.json"
    content = json.loads(path.read_text())
    model = content["model"]
    first = VOCAB_SIZE - len(markers)
    model["merges"] = model["merges"][: -len(markers)]
    model["vocab"] = {piece: token for piece, token in model["vocab"].items() if token < first}
    for token, marker in enumerate(markers, first):
        model["vocab"][marker] = token
        content["added_tokens"].append(content["added_tokens"][0] | {"id": token, "content": marker})
    path.write_text(json.dumps(content))
    (Path(folder) / "chat_template.jinja").write_text(TEMPLATE)
    return str(folder)
