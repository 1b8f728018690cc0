"""Follows each request to its end, and moves it to other workers when one fails."""
