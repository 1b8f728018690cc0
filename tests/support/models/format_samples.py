"""What the contract tests in `tests/common/api/parsers` need to know about each tool call format.

A new format adds one entry to `SAMPLES`. The parsers in these tests are offered `TOOLS`.
"""

import json
from typing import NamedTuple

from twostroke.common.api.conversation.messages import Tool, ToolCall
from twostroke.common.api.tool_formats.registry import TOOL_FORMATS

TOOLS = [Tool("f", {"properties": {"a": {"type": "integer"}, "s": {"type": "string"}}}), Tool("g")]
F_CALL, G_CALL = ("f", '{"a": 1}'), ("g", "{}")


class Reasoned(NamedTuple):
    """Reasoning, in a list of expected parts."""

    text: str


class Sample(NamedTuple):
    reasoning_parser: str  # a reasoning format that goes with the tool call format
    families: tuple[str, ...]  # those of `real_templates.py` that use the format
    # Answers that `format_calls` does not write, each with its parts: a text, or a call's name and arguments.
    # None stands for an answer that is text, exactly as it was written.
    cases: list[tuple[str, list | None]]
    reasoning: str = "<think>\n%s</think>\n\n"  # how the model writes its reasoning
    text: str = "%s"  # how it writes a reply without calls
    preamble: str = "%s"  # how it writes text before its calls
    has_parallel_calls: bool = True


def written(name, *calls):
    """Writes calls, each a name and its arguments as JSON, in the named format."""
    return TOOL_FORMATS[name].format_calls([ToolCall(call[0], json.loads(call[1])) for call in calls])


_F, _G = '{"name": "f", "arguments": {"a": 1}}', '{"name": "g", "parameters": {}}'
_TRICKY = json.dumps({"s": '}"\\ </tool_call>[TOOL_CALLS]<|call|>```', "t": [{"u": "é"}]})
_HERMES = [
    (f"<tool_call>\n{_F}\n</tool_call>\n<tool_call>\n{_G}\n</tool_call>\n", [F_CALL, G_CALL]),
    (f"Well.\n<tool_call>{_F}</tool_call> Done", ["Well.", F_CALL, "\nDone"]),
    (f'<tool_call>{{"name":"f","arguments":{_TRICKY}}}</tool_call>', [("f", _TRICKY)]),
    ('<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', [F_CALL]),
    ('<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', [F_CALL]),
    ('<tool_call>{"name": "g" }</tool_call>', [G_CALL]),
    ('<tool_call>{"name": "g", "arguments": null}</tool_call>', [G_CALL]),
    ('<tool_call>{"arguments": "", "name": "g"}</tool_call>', [G_CALL]),
    (f"<tool_call>{_F}<tool_call>{_G}", [F_CALL, G_CALL]),
    ('<tool_call>{"name": "f", "arguments": {"a": 1</tool_call>', [("f", '{"a": 1')]),
    ('<tool_call>{"name": "f", "arguments": {"a": "cu', [("f", '{"a": "cu')]),
    ('<tool_call>{"name": "g", "arguments": {}, "x": 1}', [G_CALL, ', "x": 1}']),
    ('<tool_call>{"name": "\\ud800", "arguments": {}}</tool_call>', None),
    ('So <tool_call>\n{"name": "f', None),
    (" a < b <tool \n", None),
]
_LLAMA3 = [
    (f"<|python_tag|>{_F}; {_G}", [F_CALL, G_CALL]),
    (f"\n{_G};{_F}", [G_CALL, F_CALL]),
    ('{"type": "function", "name": "g", "parameters": {}}', [G_CALL]),
    ('{"name": "Ada", "age": 36}', None),
    (f"Write {_G}", None),
    ("<|python_tag|>print(1)", None),
]
_MISTRAL = [
    (f"[TOOL_CALLS] [{_F}, {_G}]", [F_CALL, G_CALL]),
    ('[TOOL_CALLS][{"name": "g", "arguments": {}, "id": "abcdefghi"}]', [G_CALL]),
    (f"[TOOL_CALLS]f[CALL_ID]abc123XYZ[ARGS]{_TRICKY}", [("f", _TRICKY)]),
    ('[TOOL_CALLS]g[ARGS][TOOL_CALLS]f{"a": 1}[TOOL_CALLS]g[ARGS]', [G_CALL, F_CALL, G_CALL]),
    ("[1] [TOOL_CALLS]f[ARGS]a=1", None),
]
_CALLS, _END_CALLS = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL, _SEP, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_DEEPSEEK_V3 = [
    (f"{_CALLS}{_CALL}function{_SEP}f\n```json\n{_TRICKY}\n```{_END}{_END_CALLS}", [("f", _TRICKY)]),
    (f'{_CALLS}\n{_CALL}function{_SEP}f\n{{"a": 1}}{_END}\n{_END_CALLS}\n', [F_CALL]),
    (f"{_CALLS}{_CALL}function{_SEP}g\n```json\n```{_END}{_CALL}function{_SEP}g{_END}", [G_CALL, G_CALL]),
    (f"{_CALLS}{_CALL}function{_SEP}f\n```python\nf(1)\n```{_END}{_END_CALLS}", None),
]
_DEEPSEEK_V31 = [
    (f"{_CALLS}{_CALL}g{_SEP}{_END}{_CALL}g{_END}{_END_CALLS} Done", [G_CALL, G_CALL, "Done"]),
    (
        f"{_CALLS}{_CALL}h{_SEP}{{}}{_END}{_CALL}g{_SEP}{{}}{_END}",
        [f"{_CALLS}{_CALL}h{_SEP}{{}}{_END}", G_CALL],
    ),
    (f'{_CALLS}{_CALL}f{_SEP}{{"a": 1{_END}{_END_CALLS}', [("f", '{"a": 1')]),
    (f"{_CALLS}{_END_CALLS}", None),
]
_KIMI_CALL = (
    "<|tool_calls_section_begin|> <|tool_call_begin|> %s <|tool_call_argument_begin|> %s<|tool_call_end|>"
)
_KIMI_K2 = [
    (_KIMI_CALL % ("functions.f:12", _TRICKY), [("f", _TRICKY)]),
    (_KIMI_CALL % ("f:0", '{"a": 1}'), [F_CALL]),
    (_KIMI_CALL % ("functions.g", ""), [G_CALL]),
    (_KIMI_CALL % ("call_abc", "{}"), None),
]
_ANALYSIS, _NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
_FINAL, _COMMENTARY = "<|channel|>final<|message|>", "<|channel|>commentary<|message|>"
_HARMONY = [
    (f"{_ANALYSIS}Hm{_NEXT}{_FINAL}Yes<|return|>", [Reasoned("Hm"), "Yes"]),
    (f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{_TRICKY}<|call|>", [("f", _TRICKY)]),
    (
        f'{_ANALYSIS}Hm{_NEXT}{_COMMENTARY}Wait.{_NEXT} to=functions.f{_ANALYSIS}{{"a": 1}}',
        [Reasoned("Hm"), "Wait.", F_CALL],
    ),
    (f"{_ANALYSIS}a{_NEXT}{_ANALYSIS}b{_NEXT}{_COMMENTARY}c{_NEXT}{_FINAL}d", [Reasoned("a\nb"), "c\nd"]),
    (f"{_ANALYSIS}Hm<|channel|>commentary to=functions.g<|message|><|call|>", [Reasoned("Hm"), G_CALL]),
    ("<|channel|>commentary to=functions.g", [G_CALL]),
    ("<|channel|>final <|constrain|>json<|message|>{}", ["{}"]),
    (f"{_ANALYSIS}Hm{_NEXT}<|channel|>fin", [Reasoned("Hm")]),
    ("<|channel|>analysis to=python code<|message|>print(1)", None),
    ("<|channel|>commentary to=functions.f<|message|>a=1", None),
    (" No <channel> at all", None),
]
_QWEN_A = "<parameter=a>\n1\n</parameter>\n"
_QWEN3_CODER = [
    (f"So\n<function=f>\n{_QWEN_A}</function>\n</tool_call>", ["So", F_CALL]),
    (f"<tool_call><function=f>{_QWEN_A}</function><function=g>", [F_CALL, G_CALL]),
    ("<tool_call><function=f><parameter=s>\n1\n<parameter=a>\n1\n</function>", [("f", '{"s": "1", "a": 1}')]),
    ("<tool_call><function=f><parameter=a\n1</tool_call>", [F_CALL]),
    (f"<tool_call><function=f>{_QWEN_A * 2}</function></tool_call>", [("f", '{"a": 1, "a": 1}')]),
    ("<tool_call><function=f><parameter=s>x</parameter>y</function>", [("f", '{"s": "x</parameter>y"}')]),
    ('<tool_call>\n<function=f>\n{"a": 1}\n</function>\n</tool_call>', None),
]
_GLM = [
    ("<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>", [F_CALL]),
    ("<tool_call>f<arg_key>a</arg_key><arg_value>1</tool_call><tool_call>g", [F_CALL, G_CALL]),
    ("<tool_call>f<arg_key>s</arg_key>1<arg_key>a</arg_key><arg_value>1", [("f", '{"s": "1", "a": 1}')]),
    ("<tool_call>g<arg_key>b</arg_key><arg_value>True</arg_value>", [("g", '{"b": "True"}')]),
    ("<tool_call>f(a=1)</tool_call>", None),
]
_DSML, _INVOKE = "<｜DSML｜function_calls>", '<｜DSML｜invoke name="%s">%s</｜DSML｜invoke>'
_PARAMETER = '<｜DSML｜parameter name="%s" string="%s">%s</｜DSML｜parameter>'
_DEEPSEEK_V32 = [
    (_DSML + _INVOKE % ("g", _PARAMETER % ("b", "true", "1")), [("g", '{"b": "1"}')]),
    (_DSML + _INVOKE % ("g", _PARAMETER % ("b", "false", "[1")), [("g", '{"b": "[1"}')]),
    (_DSML + _INVOKE % ("f", _PARAMETER % ("a", "true", "1")), [F_CALL]),
    (_DSML + _INVOKE % ("f", _PARAMETER % ("s", "false", "1")), [("f", '{"s": "1"}')]),
    (_DSML + _INVOKE % ("f", '<｜DSML｜parameter name="a">1') + _INVOKE % ("g", ""), [F_CALL, G_CALL]),
    (_DSML + _INVOKE % ("h", "") + _INVOKE % ("g", ""), [_DSML + _INVOKE % ("h", ""), G_CALL]),
]
_GEMMA4 = [
    ('<|tool_call>call:f{ s: x , <|"|>a<|"|>: 1,}<tool_call|>', [("f", '{"s": "x", "a": 1}')]),
    ('<|tool_call>call:f{"s":"x, y","a":1<tool_call|>', [("f", '{"s": "x, y", "a": 1}')]),
    ('<|tool_call>call:g{a:[{b:None,c:,d:<|"|>x', [("g", '{"a": [{"b": null, "c": null, "d": "x"}]}')]),
    ("<|tool_call>call:f{s:http://x/<y>}", [("f", '{"s": "http://x/<y>"}')]),
    ("<|tool_call>call:f(a=1)<tool_call|>", None),
]

SAMPLES = {
    "hermes": Sample("qwen3", ("qwen2.5", "qwen3", "qwen3-instruct-2507", "qwen3-thinking-2507"), _HERMES),
    "llama3": Sample("qwen3", ("llama3.1", "llama3.2"), _LLAMA3, preamble="%s<|python_tag|>"),
    "mistral": Sample(
        "mistral", ("mistral-v0.3", "mistral-nemo", "mistral-medium-3.5"), _MISTRAL, "[THINK]%s[/THINK]"
    ),
    "deepseekv3": Sample(
        "deepseek-v3",
        ("deepseek-v3", "deepseek-v3-0324", "deepseek-r1", "deepseek-r1-0528", "deepseek-r1-distill"),
        _DEEPSEEK_V3,
    ),
    "deepseekv31": Sample("deepseek-v3", ("deepseek-v3.1", "deepseek-v3.2-exp"), _DEEPSEEK_V31),
    "deepseekv32": Sample("deepseek-v3", (), _DEEPSEEK_V32),
    "qwen3_coder": Sample(
        "qwen3",
        ("qwen3-coder", "qwen3-coder-next", "qwen3.5", "qwen3.5-small", "qwen3.6", "qwen3.8"),
        _QWEN3_CODER,
    ),
    "glm": Sample("glm45", ("glm4.5",), _GLM),
    "glm47": Sample("glm47", ("glm4.7", "glm5", "glm5.1", "glm5.2", "glm5.3"), _GLM),
    "gemma4": Sample("gemma4", ("gemma4-small", "gemma4"), _GEMMA4, "<|channel>thought\n%s<channel|>"),
    "kimi_k2": Sample("kimi_k2", (), _KIMI_K2),
    "gpt-oss": Sample(
        "gpt-oss",
        ("gpt-oss",),
        _HARMONY,
        reasoning=f"{_ANALYSIS}%s{_NEXT}",
        text=f"{_FINAL}%s",
        preamble=f"{_COMMENTARY}%s{_NEXT}",
        has_parallel_calls=False,
    ),
}
