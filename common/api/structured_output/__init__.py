"""Structured output: compiles JSON schemas, regexes, EBNF and structural tags to llguidance grammars.

The API server builds and checks each grammar here, and the engine computes token masks from it. Grammars are
written in Lark, which is llguidance's grammar syntax. `fields.py` and `grammar.py` are the entry points.
"""
