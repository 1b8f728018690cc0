"""SGLang's native routes: `/generate`, `/tokenize` and `/detokenize`."""
