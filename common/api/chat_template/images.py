"""Carries a conversation's images through the chat template, so that the prompt has each image's marker.

`render.py` uses `TemplateImages` for one prompt. A message's text has a marker for each image (see
`images/sources.py`). If the template shows images in messages of that role, the message becomes a list of
text and image parts, as transformers' `apply_chat_template` takes it. Otherwise the marker stays in the text,
and afterwards gets the text that the template writes around a user's image. So a tool's screenshot reaches
the model even through a template that knows only a user's images.
"""

import secrets
from collections.abc import Sequence
from typing import Any

from ..conversation.messages import Conversation
from ..errors import ApiError
from ..images.sources import MARKER_EDGE, MARKERS
from .probe import ChatTemplate, Json


class TemplateImages:
    """Turns markers into image parts before the template runs, and its placeholders into markers after."""

    def __init__(self, template: ChatTemplate, placeholder: str) -> None:
        """`placeholder` is what the model's template writes for an image, such as `<image>`."""
        self._template = template
        self._placeholder = placeholder
        self._quoted = secrets.token_hex(10)  # stands for a placeholder that is merely part of a text
        self._markers_of_parts: list[str] = []

    def hide_placeholders(self, value: Any) -> Any:
        """Returns a copy of the template's input in which no string has the placeholder."""
        if isinstance(value, str):
            return value.replace(self._placeholder, self._quoted)
        if isinstance(value, dict):
            return {self.hide_placeholders(key): self.hide_placeholders(each) for key, each in value.items()}
        return list(map(self.hide_placeholders, value)) if isinstance(value, list | tuple) else value

    def to_parts(self, messages: Sequence[Json]) -> list[Json]:
        """Returns the messages as the template is to get them."""
        return [self._with_parts(message) for message in self.hide_placeholders(messages)]

    def to_markers(self, prompt: str, param: str) -> str:
        """Replaces each placeholder that the template has written by the marker of its image part."""
        pieces, markers = prompt.split(self._placeholder), [*self._markers_of_parts, ""]
        if len(pieces) != len(markers):
            raise _lost_image_error(param)
        return "".join(piece + marker for piece, marker in zip(pieces, markers, strict=True))

    def finish(self, prompt: str, conversation: Conversation) -> str:
        """Completes the images that stayed in a text. Raises a 400 unless the prompt has each image once."""
        given = [marker for message in conversation.messages for marker in MARKERS.findall(message.text)]
        if sorted(MARKERS.findall(prompt)) != sorted(given):
            raise _lost_image_error(conversation.param)
        if in_text := set(given).difference(self._markers_of_parts):
            before, after = self._template.text_around_image(self._placeholder)
            prompt = MARKERS.sub(
                lambda found: before + found[0] + after if found[0] in in_text else found[0], prompt
            )
        return prompt.replace(self._quoted, self._placeholder)

    def _with_parts(self, message: Json) -> Json:
        content = message["content"]
        is_shown = (
            isinstance(content, str)
            and MARKER_EDGE in content
            and self._template.shows_image(message["role"], self._placeholder)
        )
        if not is_shown:
            return message
        pieces = MARKERS.split(content)
        self._markers_of_parts += pieces[1::2]
        parts = [
            {"type": "image"} if index % 2 else {"type": "text", "text": piece}
            for index, piece in enumerate(pieces)
            if piece
        ]
        return message | {"content": parts}


def _lost_image_error(param: str) -> ApiError:
    cause = "this model's chat template cannot show every image of the conversation where it stands"
    advice = "move the images into a user's message, or start the workers with another --chat-template"
    return ApiError(400, f"{cause}; {advice}", param)
