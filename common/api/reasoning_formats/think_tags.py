"""The reasoning formats that use `<think>` and `</think>`, which differ only in how the section begins."""

from .base import TaggedReasoning


class Qwen3Reasoning(TaggedReasoning):
    """The prompt or the model opens the section, if there is one. DeepSeek V3.1 and Kimi K2 do the same."""

    markers = ("<think>", "</think>")


class DeepSeekR1Reasoning(Qwen3Reasoning):
    """Every turn begins with reasoning, also if nothing opens the section."""

    def _is_opened_by(self, prompt: str) -> bool:
        """DeepSeek's templates let the model's turn go on after a tool's result, without new reasoning."""
        return not prompt.endswith(("<｜tool▁outputs▁end｜>", "<｜tool▁output▁end｜>"))

    def matches_template(self, template: str) -> bool:
        """No template needs this format, since one that opens the section does so in the prompt."""
        return False


class Glm45Reasoning(Qwen3Reasoning):
    """GLM-4.5 and 4.6 write a newline before `<think>`, and before their text if thinking is turned off."""

    begins_with_newline = True

    def matches_template(self, template: str) -> bool:
        return super().matches_template(template) and "<|observation|>" in template
