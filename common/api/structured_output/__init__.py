"""Compiles JSON schemas, regexes, EBNF and tool definitions to llguidance grammars."""
