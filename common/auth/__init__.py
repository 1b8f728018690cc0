"""The cluster key, API keys, and the rules for who may call or dial what."""
