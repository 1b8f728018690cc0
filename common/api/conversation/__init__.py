"""The conversation and the output stream that the chat, Responses and Messages APIs all translate."""
