"""Movers of byte ranges from one worker's pool into another's."""
