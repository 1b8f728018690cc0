"""The router, which serves the HTTP API over a cluster of prefill and decode workers. It never imports torch.

`dispatch/` runs each request, `routing/` chooses its workers, `workers/` tracks the cluster's members, and
`status/` feeds the status page. `mini_lb/` is the plain HTTP proxy that `--mini-lb` selects.
"""
