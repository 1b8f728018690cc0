"""The images of a request: finding them in its body, loading their files, and placing them in its prompt."""
