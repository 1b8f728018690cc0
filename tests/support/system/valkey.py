"""Runs a real Valkey server in a private network namespace."""

import contextlib
import subprocess
import sys
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from ..servers.processes import wait_until

SERVER = Path(sys.prefix) / "tools" / "valkey" / "bin" / "valkey-server"
PORT = 6400
PASSWORD = "a-long-password"


@contextlib.contextmanager
def valkey(namespace, *flags):
    """Enters the namespace for the block, and yields the server's process and a client."""
    assert SERVER.exists(), f"{SERVER} is missing; run make tools"
    own = ("--bind", "127.0.0.1", "--port", PORT, "--requirepass", PASSWORD, "--save", "")
    own += ("--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru")
    client = redis.Redis("127.0.0.1", PORT, password=PASSWORD, retry=Retry(NoBackoff(), 0))

    def answers():
        assert process.poll() is None
        with contextlib.suppress(redis.ConnectionError):
            return client.ping()

    with namespace.entered(), client, subprocess.Popen([SERVER, *map(str, own + flags)]) as process:
        try:
            wait_until(answers)
            yield process, client
        finally:
            process.kill()
