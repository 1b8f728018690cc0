"""The reasoning format of Magistral, Ministral 3 and Mistral Medium 3.5: `[THINK]...[/THINK]`."""

from .base import TaggedReasoning


class MistralReasoning(TaggedReasoning):
    markers = ("[THINK]", "[/THINK]")
