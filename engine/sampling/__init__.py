"""Turns logits into tokens: logits processors, grammar masks, seeded sampling and logprobs."""
