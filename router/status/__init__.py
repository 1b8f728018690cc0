"""Collects the figures of the live status page."""
