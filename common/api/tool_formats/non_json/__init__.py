"""What the tool call formats share whose arguments are not JSON: their parsers and grammars."""
