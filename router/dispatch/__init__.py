"""Sends each request to its workers, relays its tokens, and retries it elsewhere when a worker fails."""
