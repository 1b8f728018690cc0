"""Starts real and fake servers and clusters, and sends requests to them."""
