"""The reasoning format of Gemma 4: `<|channel>thought\\n...<channel|>`.

The opener is the token `<|channel>` together with the channel's name, which is ordinary text.
"""

from .base import TaggedReasoning


class Gemma4Reasoning(TaggedReasoning):
    markers = ("<|channel>thought", "<channel|>")
