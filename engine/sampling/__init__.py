"""From logits to tokens: logits processors, grammars, the draw and logprobs."""
