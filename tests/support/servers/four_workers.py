"""A real 2P2D cluster with small KV pools, whose workers can be killed and restarted at their addresses."""

import contextlib

from .clusters import CPU, free_port
from .processes import start
from .relay import Relay

POOL_TOKENS = 2048
HANDOFF_TIMEOUT_S = 4
NARROW_BATCH_SIZE = 4
PREFILLS, DECODES = ("p0", "p1"), ("narrow", "relayed")


class FourWorkers(contextlib.ExitStack):
    """The four workers, by name.

    The decode worker `narrow` runs few requests at once. The decode worker `relayed` reserves few tokens for
    growth, so it retracts often, and it receives its KV pages through `kv_relay`.
    """

    def __init__(self, model):
        super().__init__()
        token, control, self._transfer_port = free_port(), free_port(), free_port()
        shared = ("--model", model, *CPU, "--max-total-tokens", POOL_TOKENS, "--chunked-prefill-size", 256)
        own = {name: ("prefill", "--disaggregation-bootstrap-port", free_port()) for name in PREFILLS}
        own["narrow"] = ("decode", "--max-running-requests", NARROW_BATCH_SIZE, "--max-queued-requests", 128)
        own["relayed"] = (
            *("decode", "--advertise-host", "127.0.0.2", "--num-reserved-decode-tokens", 16),
            *("--token-port", token, "--disaggregation-control-port", control),
            *("--disaggregation-transfer-port", self._transfer_port),
        )
        self._commands = {
            name: (*flags, *shared, "--disaggregation-timeout", HANDOFF_TIMEOUT_S, "--port", free_port())
            for name, flags in own.items()
        }
        self._servers = {}
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self._relay(token), self._relay(control), self.open_kv_port()
            self.revive()
            on_failure.pop_all()

    def __getitem__(self, name):
        return self._servers[name]

    def __iter__(self):
        return iter(self._servers.values())

    def open_kv_port(self):
        self.kv_relay = self._relay(self._transfer_port)

    def revive(self):
        """Starts every worker that is not running, and waits until all are ready."""
        for name, command in self._commands.items():
            if name not in self._servers or self[name].process.poll() is not None:
                self._servers[name] = self.enter_context(start(*command))
        for server in self:
            server.wait_ready()

    def _relay(self, port):
        return self.enter_context(contextlib.closing(Relay(("127.0.0.1", port), ("127.0.0.2", port))))
