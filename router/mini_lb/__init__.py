"""`router --mini-lb`: a plain HTTP proxy in front of prefill and decode workers."""
