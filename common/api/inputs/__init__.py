"""Turns a request's fields into the prompts and sampling parameters that an engine takes."""
