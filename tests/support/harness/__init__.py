"""Runs one part of Twostroke under a test's control, such as an engine, a hand-off or the dispatcher."""
