"""The command line and all start-up wiring."""
