"""`/v1/chat/completions`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from ...protocol.engine import MAX_TOP_LOGPROBS, Role, Scoring
from ..backend import ServedModel
from ..errors import ApiError
from ..inputs.prompt import prompt_tokens
from ..parsers.tool_formats import HERMES, ToolFormat
from ..structured_output.fields import structure_of
from ..structured_output.grammar import Constraint, build_grammar
from ..structured_output.tool_grammar import Named, Tool, tool_constraint
from ..text.answer import Answer
from .base import Choice, OpenAiBody, OpenAiJob
from .chat_choice import ChatChoice, Parsing
from .chat_messages import Message, template_message
from .tools import FunctionTool, ToolChoice, offered_tools, reasoning_format_of, tool_format_of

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
    tools: list[FunctionTool] | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    only_as: ClassVar[Mapping[str, object]] = {
        **OpenAiBody.only_as,
        "modalities": ["text"],
        "best_of": 1,
        "echo": False,
    }

    @property
    def is_slow(self) -> bool:
        return super().is_slow or bool(self.tools)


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
        added_tokens = model.tokenizer.added_tokens
        structure = structure_of(model.tokenizer, body, body.response_format)
        tools = offered_tools(body.tools or [], body.tool_choice)
        tool_format = tool_format_of(model, body.tool_choice) if tools else None
        constraint = _with_tools(body, tool_format or HERMES, structure.constraint, added_tokens)

        messages = [template_message(each, f"messages[{index}]") for index, each in enumerate(body.messages)]
        # As in SGLang, there is nothing to continue unless the assistant has the last word.
        continues = body.continue_final_message and messages[-1]["role"] == "assistant"
        text = model.tokenizer.render_chat(
            messages,
            template=model.options.chat_template,
            tools=tools or None,
            continue_final_message=continues,
            variables=_template_variables(body, model),
        )
        reasoning_format, reasoning = reasoning_format_of(model), None
        if reasoning_format:
            reasoning = reasoning_format.after(text, messages[-1]["content"] if continues else "")
        markers = [marker for each in (tool_format, reasoning_format) if each for marker in each.markers]
        self._add_prompts(
            [prompt_tokens(model, text, "messages", add_special_tokens=False)],
            default_max_tokens=None,
            scoring=Scoring(top=body.top_logprobs) if body.logprobs else None,
            grammar=constraint and build_grammar(constraint, reasoning, added_tokens),
            kept_tokens=structure.kept_tokens.union(
                added_tokens[each] for each in markers if each in added_tokens
            ),
        )
        names = [tool["function"]["name"] for tool in tools]
        self._parsing = Parsing(reasoning, body.separate_reasoning, body.stream_reasoning, tool_format, names)

    def _choice(self, answer: Answer) -> Choice:
        return ChatChoice(answer, self.model.tokenizer, self._parsing)


def _with_tools(
    body: ChatBody, tool_format: ToolFormat, otherwise: Constraint | None, added_tokens: Mapping[str, int]
) -> Constraint | None:
    functions = (tool.function for tool in body.tools or ())
    choice = body.tool_choice
    return tool_constraint(
        tool_format,
        [Tool(each.name, each.parameters, bool(each.strict)) for each in functions],
        choice if isinstance(choice, str) else Named(choice.function.name),
        added_tokens,
        parallel=body.parallel_tool_calls,
        otherwise=otherwise,
    )


def _template_variables(body: ChatBody, model: ServedModel) -> dict[str, Any]:
    variables = body.chat_template_kwargs or {}
    if reserved := min(variables.keys() & model.tokenizer.reserved_variables, default=None):
        param = f"chat_template_kwargs.{reserved}"
        raise ApiError(400, f"`{param}` is not supported: that name is not a template's to use", param)
    return (
        variables
        if body.reasoning_effort is None
        else {"reasoning_effort": body.reasoning_effort} | variables
    )
