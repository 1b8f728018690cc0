"""Adapts a conversation to a model's chat template, so that the prompt loses nothing."""
