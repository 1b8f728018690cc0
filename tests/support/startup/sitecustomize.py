"""Python imports this at start-up. A test that has its own sitecustomize.py must repeat this import."""

import import_shortcuts  # noqa: F401
