"""Holds one conversation through the real `openai` or `anthropic` client, as an agent's loop does.

Each class sends the server's own replies back as history. The clients validate every reply and every event
against their types.
"""

import json
from typing import NamedTuple

import anthropic
import openai

MODEL = "agent"
_CLIENT_OPTIONS = {"api_key": "the-key-of-the-agents", "max_retries": 0, "_strict_response_validation": True}
API_KEY = _CLIENT_OPTIONS["api_key"]


def _function(name, description, parameter):
    schema = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
    return {"name": name, "description": description, "parameters": schema}


FUNCTIONS = [
    _function("get_weather", "Looks up the weather.", "location"),
    _function("save_note", "Saves a note.", "text"),
]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


class Reply(NamedTuple):
    """A reply, without what differs between the APIs."""

    reasoning: str
    text: str
    calls: list  # pairs of a name and its parsed arguments
    prompt_tokens: int
    cached_tokens: int


class AgentClient:
    """`on_event` is called with each event of a stream. Without it, replies are not streamed."""

    def __init__(self, url, system, on_event=None, **extra_body):
        self.system, self.on_event, self.extra_body = system, on_event, extra_body
        self.history, self.call_id = [], None
        self.client = self.connect(url)

    def connect(self, url):
        return openai.OpenAI(base_url=f"{url}/v1", **_CLIENT_OPTIONS)

    def ask(self, text):
        self.history.append({"role": "user", "content": text})
        return self.next_reply()

    def give_result(self, text):
        """Answers the last call."""
        self.history.append(self.result_message(text))
        return self.next_reply()

    def request(self, resource, final_getter, **fields):
        fields |= {"model": MODEL, "extra_body": self.extra_body}
        if not self.on_event:
            return resource.create(**fields)
        with resource.stream(**fields) as events:
            for event in events:
                self.on_event(event)
            return getattr(events, final_getter)()


class ChatClient(AgentClient):
    ARGUMENTS_EVENT = "tool_calls.function.arguments.delta"

    def result_message(self, text):
        return {"role": "tool", "tool_call_id": self.call_id, "content": text}

    def next_reply(self):
        reply = self.request(
            self.client.chat.completions,
            "get_final_completion",
            messages=[{"role": "system", "content": self.system}, *self.history],
            tools=CHAT_TOOLS,
            **({"stream_options": {"include_usage": True}} if self.on_event else {}),
        )
        (choice,), usage = reply.choices, reply.usage
        message, calls = choice.message, choice.message.tool_calls or []
        assert choice.finish_reason == ("tool_calls" if calls else "stop")
        self.history.append(message)
        self.call_id = calls[-1].id if calls else None
        return Reply(
            message.reasoning_content,
            message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
        )


class ResponsesClient(AgentClient):
    """Sends the whole history each time, and stores nothing."""

    ARGUMENTS_EVENT = "response.function_call_arguments.delta"

    def result_message(self, text):
        return {"type": "function_call_output", "call_id": self.call_id, "output": text}

    def state_fields(self):
        return {"store": False}

    def remember(self, response):
        self.history += response.output

    def next_reply(self):
        response = self.request(
            self.client.responses,
            "get_final_response",
            instructions=self.system,
            input=self.history,
            tools=[{"type": "function", **function} for function in FUNCTIONS],
            **self.state_fields(),
        )
        assert response.status == "completed"
        self.remember(response)
        calls = [item for item in response.output if item.type == "function_call"]
        self.call_id = calls[-1].call_id if calls else None
        return Reply(
            "".join(
                part.text for item in response.output if item.type == "reasoning" for part in item.content
            ),
            response.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            response.usage.input_tokens,
            response.usage.input_tokens_details.cached_tokens,
        )


class StoredResponsesClient(ResponsesClient):
    """Sends only the new items, and names the previous response."""

    previous_id = None

    def state_fields(self):
        return {"previous_response_id": self.previous_id}

    def remember(self, response):
        self.history, self.previous_id = [], response.id


class MessagesClient(AgentClient):
    ARGUMENTS_EVENT = "input_json"

    def connect(self, url):
        return anthropic.Anthropic(base_url=url, **_CLIENT_OPTIONS)

    def result_message(self, text):
        result = {"type": "tool_result", "tool_use_id": self.call_id, "content": text}
        return {"role": "user", "content": [result]}

    def next_reply(self):
        message = self.request(
            self.client.messages,
            "get_final_message",
            max_tokens=2048,
            system=self.system,
            messages=self.history,
            thinking={"type": "adaptive"},
            tools=[
                {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
                for each in FUNCTIONS
            ],
        )
        blocks, usage = message.content, message.usage
        calls = [block for block in blocks if block.type == "tool_use"]
        assert message.stop_reason == ("tool_use" if calls else "end_turn")
        self.history.append({"role": "assistant", "content": blocks})
        self.call_id = calls[-1].id if calls else None
        return Reply(
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            "".join(block.text for block in blocks if block.type == "text"),
            [(call.name, call.input) for call in calls],
            usage.input_tokens + usage.cache_read_input_tokens,
            usage.cache_read_input_tokens,
        )


AGENT_CLIENTS = {
    "chat": ChatClient,
    "responses": ResponsesClient,
    "stored responses": StoredResponsesClient,
    "messages": MessagesClient,
}
