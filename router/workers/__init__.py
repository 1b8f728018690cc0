"""Tracks the cluster's workers: how they join and leave, the connections to them, and their roles."""
