"""The response store: its logic in `responses.py`, and its memory and Redis back ends."""
