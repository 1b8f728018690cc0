"""The formats in which model families write tool calls, each with its parser, grammar and detection."""
