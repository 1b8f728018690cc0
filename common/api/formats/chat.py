"""`/v1/chat/completions`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from ...messages import MAX_TOP_LOGPROBS, Role, Scoring
from ..answer import Answer
from ..backend import ServedModel
from ..errors import ApiError
from ..prompt import prompt_tokens
from .chat_choice import ChatChoice
from .messages import Message, template_message
from .openai import Choice, OpenAiBody, OpenAiJob

MAX_MESSAGES = 16_384


class ChatBody(OpenAiBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    parallel_tool_calls: bool = True
    tool_choice: Literal["none", "auto"] = "auto"

    only_as: ClassVar[Mapping[str, object]] = {**OpenAiBody.only_as, "modalities": ["text"], "tools": []}


class ChatJob(OpenAiJob):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: ServedModel, role: Role | None) -> None:
        super().__init__(body, model, role)
        limit = body.either("max_tokens", "max_completion_tokens")
        if limit.value == 0:
            raise ApiError(400, f"`{limit.param}` is invalid: Expected `int` >= 1", limit.param)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        text = _render(body, model)
        self._add_prompts(
            [prompt_tokens(model, text, "messages", add_special_tokens=False)],
            default_max_tokens=model.context_length,
            scoring=Scoring(top=body.top_logprobs) if body.logprobs else None,
        )

    def _choice(self, answer: Answer) -> Choice:
        return ChatChoice(answer, self.model.tokenizer)


def _render(body: ChatBody, model: ServedModel) -> str:
    variables = body.chat_template_kwargs or {}
    if reserved := min(variables.keys() & model.tokenizer.reserved_variables, default=None):
        param = f"chat_template_kwargs.{reserved}"
        raise ApiError(400, f"`{param}` is not supported: that name is not a template's to use", param)
    if body.reasoning_effort is not None:
        variables = {"reasoning_effort": body.reasoning_effort} | variables
    return model.tokenizer.render_chat(
        [template_message(message, f"messages[{index}]") for index, message in enumerate(body.messages)],
        template=model.options.chat_template,
        # As in SGLang, there is nothing to continue unless the assistant has the last word.
        continue_final_message=body.continue_final_message and body.messages[-1].role == "assistant",
        variables=variables,
    )
