"""Compiles JSON schemas to Lark, llguidance's grammar syntax. `../grammar.py` is the entry point.

llguidance has a schema compiler of its own, but it is exact only for a subset of JSON Schema. `plain.py`
recognises that subset, which covers most schemas. Any other schema is compiled in the sandbox in three steps:
`document.py` checks its keywords and resolves its references, `normalise.py` reduces it to the unions of
`normal_form.py`, and `to_lark.py` writes the rules.
"""
