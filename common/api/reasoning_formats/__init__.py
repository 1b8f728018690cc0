"""The formats in which model families write their reasoning, each with its parser, grammar and detection."""
