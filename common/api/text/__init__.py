"""Everything between text and tokens: the tokenizer, chat templates, detokenisation and stop conditions."""
