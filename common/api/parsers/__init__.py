"""Streaming parsers that find reasoning and tool calls in a model's output."""
