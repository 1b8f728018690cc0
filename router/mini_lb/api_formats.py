"""What the proxy must know about each API's replies: how a stream ends, and how an error is written into it.

`app.py` gives each `Relay` the `ApiFormat` of its route. `responses.py` has that of the Responses API.
"""

from ...common.api.errors import MESSAGES_PATH, ApiError
from ...common.api.http.json_encoding import DONE, event


class ApiFormat:
    """The format of chat, completions and `/generate`, whose replies pass unchanged."""

    changes_replies = False  # if true, the proxy reads each response or event whole, however large it is

    async def finish_reply(self, data: bytes) -> bytes:
        """Returns what the client gets for a worker's response that is not streamed."""
        return data

    async def pass_events(self, events: bytes) -> tuple[bytes, bool]:
        """Returns what the client gets for the worker's next events, and whether they end the stream."""
        return events, events.endswith(DONE)

    def for_client(self, error: ApiError) -> ApiError:
        """Returns an error in the terms of the client's body, where the workers got a different one."""
        return error

    def failure_events(self, error: ApiError) -> bytes:
        """Returns the events that end a stream which has failed after its first event."""
        return event(error.body()) + DONE


class MessagesFormat(ApiFormat):
    """The format of Anthropic's Messages API, whose streams end with a named event and without `[DONE]`."""

    async def pass_events(self, events: bytes) -> tuple[bytes, bool]:
        # JSON escapes its newlines, so no text of the model can match.
        return events, b"event: message_stop\n" in events or b"event: error\n" in events

    def failure_events(self, error: ApiError) -> bytes:
        return event(error.body(MESSAGES_PATH), "error")
