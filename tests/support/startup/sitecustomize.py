"""A test that brings a file of this name hides this one, and imports `quick_start` itself."""

import quick_start  # noqa: F401
