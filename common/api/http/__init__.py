"""The HTTP plumbing under the routes: request bodies, responses, draining and the request log."""
