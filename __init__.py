"""Twostroke serves language models with prefill and decode on separate worker pools.

The public surface is the command line and the HTTP routes. Every Python module is internal.
"""

__version__ = "0.1.0"
