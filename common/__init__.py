"""Code that every process shares: the HTTP API, settings, messages and metrics. It never imports torch."""
