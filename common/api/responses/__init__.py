"""OpenAI's Responses API (`/v1/responses`), and the store that keeps responses for `previous_response_id`."""
