"""The ways in which models write tool calls."""

import secrets
import string
from dataclasses import dataclass

HERMES_CLOSER = "</tool_call>"
MISTRAL_ARGUMENTS = "[ARGS]"
MISTRAL_CALL_ID = "[CALL_ID]"
NAME_CHARACTER = r"[\w.:/-]"


@dataclass(frozen=True)
class ToolFormat:
    markers: tuple[str, ...]  # the first one announces calls
    arguments_key: str = "arguments"
    id_prefix: str = "call_"
    id_length: int = 24

    @property
    def opener(self) -> str:
        return self.markers[0]

    def new_call_id(self) -> str:
        alphabet = string.ascii_letters + string.digits
        return self.id_prefix + "".join(secrets.choice(alphabet) for _ in range(self.id_length))


# <tool_call>{"name": "f", "arguments": {}}</tool_call>, once for each call
HERMES = ToolFormat(("<tool_call>", HERMES_CLOSER))
# <|python_tag|>{"name": "f", "parameters": {}}; {...}, where an answer's start needs no tag
LLAMA3 = ToolFormat(("<|python_tag|>",), arguments_key="parameters")
# [TOOL_CALLS][{"name": "f", "arguments": {}}, {...}], or [TOOL_CALLS]f[ARGS]{} once for each call.
# Mistral's templates refuse any id but nine letters and digits.
MISTRAL = ToolFormat(("[TOOL_CALLS]", MISTRAL_ARGUMENTS, MISTRAL_CALL_ID), id_prefix="", id_length=9)

TOOL_FORMATS = {"qwen": HERMES, "qwen25": HERMES, "hermes": HERMES, "llama3": LLAMA3, "mistral": MISTRAL}


def detect_tool_format(template: str) -> str | None:
    """The key of `TOOL_FORMATS` that a chat template teaches its model."""
    if MISTRAL.opener in template:
        return "mistral"
    if HERMES.opener in template:  # Qwen3-Coder and GLM put XML between the same tags
        return None if "<function=" in template or "<arg_key>" in template else "hermes"
    if LLAMA3.opener in template or ("<|start_header_id|>" in template and '"parameters"' in template):
        return "llama3"
    return None
