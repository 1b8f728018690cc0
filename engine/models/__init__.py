"""One decoder, and what each model family does differently."""
