"""Image files and image processors, without torch. The API and the engine both use this package."""
