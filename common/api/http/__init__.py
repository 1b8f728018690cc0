"""Request bodies, streamed replies, authentication, draining and the request log."""
