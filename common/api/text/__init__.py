"""Tokenisation, detokenisation and stop conditions."""
