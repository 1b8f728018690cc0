"""Implements `truncation: "auto"`, which drops the oldest messages of a conversation that is too long."""

from bisect import bisect_left
from dataclasses import replace

from ..backend import ServedModel
from ..conversation.messages import Conversation
from ..conversation.turn import render_prompt
from ..errors import ApiError
from ..images.prompt import tokenize_with_images
from ..inputs.prompt import TEMPLATED_PROMPT

_DEFAULT_ANSWER_SHARE = 8  # without a token limit, an eighth of the context is kept free for the answer


def truncate(conversation: Conversation, model: ServedModel, max_output_tokens: int | None) -> Conversation:
    """Drops as few old messages as possible, so that the prompt and the answer fit the context.

    Whole turns go first. If the last turn is too long by itself, its oldest replies go, each with its tool
    results. The system messages, the last user message and the last reply always stay. If those alone are too
    long, they are returned, and tokenising them raises the usual error.
    """
    messages = conversation.messages
    max_prompt_tokens = model.context_length - (
        max_output_tokens or model.context_length // _DEFAULT_ANSWER_SHARE
    )
    users = [index for index, message in enumerate(messages) if message.role == "user"]
    last_user = users[-1] if users else -1
    replies = [index for index in range(last_user + 1, len(messages)) if messages[index].role == "assistant"]
    starts = sorted({0, *users, *replies})

    def starting_at(start: int) -> Conversation:
        kept = [
            message
            for index, message in enumerate(messages)
            if index >= start or index == last_user or message.role == "system"
        ]
        return replace(conversation, messages=kept)

    def fits(start: int) -> bool:
        text = render_prompt(starting_at(start), model)
        try:
            tokens = tokenize_with_images(
                conversation.images, model, text, conversation.param, TEMPLATED_PROMPT
            ).tokens
        except ApiError as error:
            if error.param != conversation.param:  # an image or an option is at fault, and not the length
                raise
            return False
        # With --allow-auto-truncate, a text that is too long comes back one token short of the context.
        return len(tokens) <= min(max_prompt_tokens, model.context_length - 2)

    if fits(0):
        return conversation
    return starting_at(starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])
