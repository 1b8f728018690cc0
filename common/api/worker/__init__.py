"""The HTTP API of one worker, over that worker's own engines."""
