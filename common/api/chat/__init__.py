"""What models write besides plain text: reasoning, tool calls, and answers that follow a grammar.

Before a request is submitted, in a thread, because a new grammar waits for its trial (`trials`):

    reasoning = reasoning_format.after(prompt)                    # None if the prompt turned it off
    constraint = json_schema_constraint(schema, "response_format")  # or another of `grammars`, or None
    constraint = tool_constraint(tool_format, tools, "auto", added_tokens, otherwise=constraint)
    grammar = constraint and build_grammar(constraint, reasoning, added_tokens)

Then each sample's text goes through a `ReasoningSplitter`, and the content from that through a
`ToolCallParser`.

A format's markers may be tokens of their own, which asks two things of the caller. `added_tokens` maps the
text of every added token of the tokenizer, special or not, to its id. And the detokenizer must show the
tokens in a format's `markers` even while it skips other special tokens.
"""
