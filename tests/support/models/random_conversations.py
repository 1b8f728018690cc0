"""Builds seeded conversations of every shape that the APIs allow, with a unique marker in each field."""

import itertools
import json
import random

from twostroke.common.api.conversation.messages import Conversation, Message, Tool, ToolCall

# What chat templates search a text for.
TEMPLATE_MARKERS = (
    "<think>",
    "</think>",
    "<|channel|>final<|message|>",
    "<|channel>",
    "<channel|>",
    "[/THINK]",
    "<tool_response>",
)


class RandomConversation:
    """One `conversation`, and the `markers` that its prompt must have. Reasoning may be dropped."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._numbers = itertools.count(1000)
        self._call_ids = []
        self.markers = []
        tools = [self._tool() for _ in range(self._random.choice((0, 1, 2)))]
        messages = [self._message(f"messages[{index}]") for index in range(self._random.randint(1, 9))]
        continues = self._random.random() < 0.2
        self.conversation = Conversation(messages=messages, tools=tools, continue_final_message=continues)

    def _marker(self):
        self.markers.append(f"m{next(self._numbers)}m")
        return self.markers[-1]

    def _one_of(self, *makers):
        return self._random.choice(makers)()

    def _text(self):
        def with_template_marker():
            return f"{self._marker()} {self._random.choice(TEMPLATE_MARKERS)} {self._marker()}"

        return self._one_of(self._marker, self._marker, with_template_marker, str)

    def _message(self, param):
        roles = ["system", "user", "user", "assistant", "assistant", "assistant", "tool"]
        role = self._random.choice(roles + ["tool"] * 4 * bool(self._call_ids))
        fields = {"name": self._marker() if self._random.random() < 0.1 else None, "param": param}
        if role == "assistant":
            fields["reasoning"] = self._random.choice((None, "Hm.", "Hm, <|channel|>final<|message|>."))
            fields["calls"] = [self._call() for _ in range(self._random.choice((0, 0, 1, 1, 2, 3)))]
        elif role == "tool":
            self._random.shuffle(self._call_ids)
            fields["call_id"] = (
                self._call_ids.pop() if self._call_ids else self._random.choice((None, "lost"))
            )
        return Message(role, self._text(), **fields)

    def _call(self):
        marker = self._marker
        arguments = self._one_of(
            lambda: {marker(): self._text()},
            lambda: json.dumps({marker(): [{marker(): marker()}, None, 1.5], "items": True}),
            lambda: f'{{"{marker()}": "{marker()}',
            lambda: json.dumps([marker()]),
            str,
            dict,
        )
        self._call_ids.append(
            self._random.choice((None, "call_0", f"toolu_{next(self._numbers)}", "a1b2c3d4e"))
        )
        return ToolCall(marker(), arguments, self._call_ids[-1])

    def _tool(self):
        parameters = self._one_of(lambda: None, dict, self._object, self._object, self._object)
        return Tool(self._marker(), parameters, description=self._one_of(lambda: None, self._marker))

    def _object(self, depth=0):
        properties = {self._marker(): self._schema(depth + 1) for _ in range(self._random.randint(0, 3))}
        schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
        return schema | ({"$defs": {self._marker(): self._schema(2)}} if self._random.random() < 0.2 else {})

    def _schema(self, depth):
        marker = self._marker
        leaves = (
            lambda: True,
            lambda: False,
            lambda: {"type": "string", "description": marker()},
            lambda: {"type": "string", "enum": [marker(), marker()]},
            lambda: {"type": "string", "pattern": marker(), "title": marker()},
            lambda: {"type": "integer", "enum": [1, 2], "default": 1, "description": marker()},
            lambda: {"type": ["string", "null"], "enum": [marker(), None]},
            lambda: {"$ref": f"#/$defs/{marker()}"},
            lambda: {"const": marker(), "name": marker()},
        )
        branches = (
            lambda: self._object(depth),
            lambda: {"type": "array", "items": self._schema(depth + 1)},
            lambda: {self._random.choice(("anyOf", "oneOf")): [self._schema(depth + 1), {"type": "null"}]},
        )
        return self._one_of(*leaves, *branches * 2) if depth < 3 else self._one_of(*leaves)
