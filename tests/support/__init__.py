"""Models, stand-ins and process helpers that the tests share."""
