"""`router --mini-lb`: a plain HTTP proxy in front of prefill and decode workers, which may be SGLang's.

The proxy adds bootstrap fields to a request, posts it to both workers, and relays the decode worker's bytes.
It never tokenises, so it has no cache-aware routing and cannot resume a stream. `relay.py` has the main path.
Only on the Responses API does it change more, because it holds the response store (`responses.py`).
"""
