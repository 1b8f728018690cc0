"""The contract of every format's grammar: it allows the model's own layout, and only what parses back."""

import json
import random

import pytest
from llguidance import LLMatcher, LLTokenizer

from support.models.format_samples import SAMPLES, written
from support.models.format_tokenizer import MARKER_KINDS, TOKENS
from support.models.tiny_models import EOS, VOCAB_SIZE
from support.servers.fake_servers import cached_tokenizer
from twostroke.common.api.backend import ServedModel
from twostroke.common.api.conversation.messages import Conversation, Message, Tool, ToolChoice
from twostroke.common.api.conversation.parts import CallStart, Text, merge_parts
from twostroke.common.api.conversation.turn import prepare_turn
from twostroke.common.api.inputs.prompt import TEMPLATED_PROMPT
from twostroke.common.api.structured_output import grammar
from twostroke.common.api.structured_output.fields import StructuredOutput
from twostroke.common.api.structured_output.sandbox_messages import CheckGrammars, CheckResult
from twostroke.common.api.tool_formats.registry import TOOL_FORMATS
from twostroke.common.config.api import ApiOptions


def one_of(*values):
    return {"properties": {"v": {"enum": [*values]}}, "required": ["v"], "additionalProperties": False}


TOOLS = [Tool("get", one_of(1, 2), strict=True), Tool("get_more", one_of('}"<b>', "é")), Tool("now")]
ARGUMENTS = {"get": [{"v": 1}, {"v": 2}], "get_more": [{"v": '}"<b>'}, {"v": "é"}], "now": [{}]}
GET, NOW = ("get", '{"v": 1}'), ("now", "{}")


@pytest.fixture(autouse=True)
def without_the_sandbox_check(monkeypatch):
    """These tests compile each grammar themselves. Those in `test_format_routes.py` use the sandbox."""
    run = grammar.SANDBOX.run
    monkeypatch.setattr(
        grammar.SANDBOX,
        "run",
        lambda task, *more: CheckResult() if type(task) is CheckGrammars else run(task, *more),
    )


class Model:
    """A format on one tokenizer. Its answers end with an EOS token or with a token that ends its turn."""

    def __init__(self, name, folder, reasoning_parser=None):
        self.name, self.sample, self.format = name, SAMPLES[name], TOOL_FORMATS[name]
        self.tokenizer = cached_tokenizer(folder)
        options = ApiOptions(
            tool_call_parser=name, reasoning_parser=reasoning_parser or self.sample.reasoning_parser
        )
        self.served = ServedModel("m", self.tokenizer, VOCAB_SIZE, 2**15, frozenset([EOS]), options)
        self.ends = {EOS, *self.served.token_ids_of(self.format.end_of_turn)}
        self.ll_tokenizer = LLTokenizer(f"{folder}/tokenizer.json", eos_token=EOS)

    def start(self, choice, constraint=None, prefill="", tools=TOOLS, budget=None):
        """Returns a matcher of the turn's grammar, and the settings of its parser."""
        conversation = Conversation(
            messages=[Message("user", "Hi")],
            tools=tools,
            tool_choice=choice,
            reasoning_budget=budget,
            template_variables={"prefill": prefill},
        )
        structure = StructuredOutput(constraint)
        turn = prepare_turn(conversation, self.served, structure, TEMPLATED_PROMPT, separates_reasoning=True)
        matcher = LLMatcher(self.ll_tokenizer, turn.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher, turn.parsers

    def accepts(self, matcher, text):
        matcher, tokens = matcher.deep_copy(), [*self.tokenizer.encode(text, add_special_tokens=False), EOS]
        return all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in tokens)

    def random_answer(self, matcher, rng):
        """Picks allowed tokens at random. It favours EOS and the markers, as tokens and spelled out."""
        layout = self.sample.reasoning + self.sample.preamble + self.sample.text + written(self.name, NOW)
        words = [*(token for token in TOKENS if token in layout), *self.sample.reasoning.split("%s")]
        preferred = [[EOS], *map(self.tokenizer.encode, filter(None, [*words, self.format.opener]))]
        preferred += [[token for letter in word for token in self.tokenizer.encode(letter)] for word in words]
        matcher, tokens, pending = matcher.deep_copy(), [], []
        while not (tokens and tokens[-1] in self.ends):
            pending = pending or (list(rng.choice(preferred)) if rng.random() < 0.6 else [])
            mask = matcher.compute_logit_bias()
            if not pending or not mask[pending[0]]:
                pending = [rng.choice([token for token, allowed in enumerate(mask) if allowed])]
            tokens.append(pending.pop(0))
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        return self.tokenizer.decode(tokens[:-1])


@pytest.fixture(params=[(name, kind) for name in TOOL_FORMATS for kind in MARKER_KINDS], ids="-".join)
def model(format_tokenizer, request):
    name, kind = request.param
    return Model(name, format_tokenizer(kind))


def calls_and_text(settings, answer):
    parser = settings.new_parser()
    parts = merge_parts(parser.add(answer) + parser.finish())
    starts = [index for index, part in enumerate(parts) if isinstance(part, CallStart)]
    calls = [(parts[index].name, json.loads(parts[index + 1].text)) for index in starts]
    return calls, "".join(part.text for part in parts if isinstance(part, Text))


def test_random_answers_parse_as_allowed_calls_that_fit_their_schemas(model):
    rng, (opener, _) = random.Random(0), model.sample.reasoning.split("%s")
    for choice, prefill in [
        (ToolChoice("auto", ["get", "now"], parallel=False), ""),
        (ToolChoice("required"), ""),
        (ToolChoice("named", ["get_more"]), opener),
    ]:
        matcher, settings = model.start(choice, prefill=prefill)
        for _ in range(5):
            calls, text = calls_and_text(settings, answer := model.random_answer(matcher, rng))
            assert all(arguments in ARGUMENTS[name] for name, arguments in calls), answer
            assert {name for name, _ in calls} <= set(choice.names or ARGUMENTS), answer
            assert model.format.opener not in text and (choice.mode == "auto" or (calls and not text)), answer
            assert len(calls) <= 1 or choice.mode == "required", answer


def test_a_random_answer_is_either_calls_or_the_requested_json(model):
    rng, constraint = random.Random(0), grammar.json_schema_constraint(one_of(7) | {"type": "object"}, "x")
    for tools in ([], TOOLS):
        matcher, settings = model.start(ToolChoice(), constraint, tools=tools)
        for _ in range(4):
            calls, text = calls_and_text(settings, answer := model.random_answer(matcher, rng))
            assert (tools and calls and not text) or (json.loads(text) == {"v": 7} and not calls), answer
        thought = model.sample.reasoning % "Hm"
        assert model.accepts(matcher, thought + model.sample.text % '{"v": 7}')
        assert (
            model.accepts(matcher, thought + written(model.name, GET)) == bool(tools)
            or model.name == "llama3"
        )


def test_the_models_own_layout_is_allowed(model):
    sample, one, two = model.sample, written(model.name, GET), written(model.name, GET, NOW)
    thought = sample.reasoning % "Hm"
    for mode in ("auto", "required"):
        (parallel, _), (single, _) = (model.start(ToolChoice(mode, parallel=each)) for each in (True, False))
        assert model.accepts(single, one) and model.accepts(single, thought + one)
        assert model.accepts(parallel, thought + two) == sample.has_parallel_calls
        assert not model.accepts(single, two)
        assert not model.accepts(parallel, thought + written(model.name, ("get", '{"v": 3}')))
        assert model.accepts(parallel, thought + sample.text % "Hello") == (mode == "auto")
        assert model.accepts(parallel, sample.preamble % "Hello" + one) == (mode == "auto")
        for marker in model.format.end_of_turn:
            if marker in model.tokenizer.added_tokens:
                assert model.accepts(single, one.removesuffix(model.format.end_of_turn[0]) + marker)


@pytest.mark.parametrize(
    ("name", "kind", "text"),
    [
        ("llama3", "text", '{"name": "now", "parameters": {}}'),
        ("llama3", "special", '<|python_tag|>{"name": "now", "parameters": {}}'),
        (
            "mistral",
            "text",
            '[TOOL_CALLS] [{"name": "now", "arguments": {}}, {"name": "now", "arguments": {}}]',
        ),
        *(("mistral", kind, "[TOOL_CALLS]now[CALL_ID]abcdefghi[ARGS]{}") for kind in MARKER_KINDS),
        *(
            ("gpt-oss", kind, "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}<|call|>")
            for kind in MARKER_KINDS
        ),
    ],
)
def test_a_familys_other_layouts_are_allowed(format_tokenizer, name, kind, text):
    model = Model(name, format_tokenizer(kind))
    assert model.accepts(model.start(ToolChoice())[0], text)


@pytest.mark.parametrize("kind", MARKER_KINDS)
@pytest.mark.parametrize(
    ("name", "reasoning_parser", "prefill", "before"),
    [
        ("hermes", "glm45", "", "\n<think>Hm</think>\n"),
        ("hermes", "glm45", "<think></think>", "\n"),
        ("hermes", "gemma4", "", "<|channel>thought\nHm<channel|>"),
        ("hermes", "gemma4", "<|channel>thought\n", "Hm<channel|>"),
        ("hermes", "deepseek-r1", "", "Hm</think>\n\n"),
        ("gpt-oss", "gpt-oss", "<|channel|>final<|message|>", ""),
        ("gpt-oss", "gpt-oss", "", "<|channel|>final <|constrain|>json<|message|>"),
    ],
)
def test_structured_output_begins_where_the_reasoning_ends(
    format_tokenizer, kind, name, reasoning_parser, prefill, before
):
    model = Model(name, format_tokenizer(kind), reasoning_parser)
    matcher, settings = model.start(ToolChoice(), grammar.json_object_constraint("x"), prefill, tools=[])
    assert model.accepts(matcher, before + "{}") and not model.accepts(matcher, before + "Yes")
    assert calls_and_text(settings, before + "{}") == ([], "{}")


@pytest.mark.parametrize("name", TOOL_FORMATS)
@pytest.mark.parametrize("tools", [TOOLS, TOOLS[1:]], ids=["strict", "free"])
def test_a_budget_limits_the_reasoning_and_nothing_else(format_tokenizer, name, tools):
    model = Model(name, format_tokenizer("special"))
    sample, (matcher, _) = model.sample, model.start(ToolChoice(), tools=tools, budget=8)
    short, long = sample.reasoning % "Hm", sample.reasoning % "Hmmmmmmmmmmmmmmm"
    for answer in (sample.text % "A text of over eight tokens", sample.preamble % "So." + written(name, NOW)):
        assert model.accepts(matcher, short + answer)
        assert not model.accepts(matcher, long + answer) and not model.accepts(
            matcher, short + short + answer
        )
