"""What every process shares: addresses, settings, wire messages and metrics. Never imports torch."""
