"""File I/O for the file back end through NIXL's POSIX plug-in, which moves a whole batch in one request."""

import secrets
import time
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from .base import ByteRows

_POLL_S = 0.0002


class NixlIo:
    """Implements `FileIo` with a NIXL agent of its own, which opens no port and registers the rows once."""

    def __init__(self, module: ModuleType, rows: ByteRows) -> None:
        self._module = module
        self._rows = rows
        self._agent: Any = None
        self.transfer({}, is_write=False)  # Opens the agent now, so that an unusable NIXL fails at start-up.

    def transfer(self, files: Mapping[int, int], is_write: bool) -> None:
        try:
            if self._agent is None:
                self._open_agent()
            if files:
                self._run_request(self._module.NIXL_WRITE if is_write else self._module.NIXL_READ, files)
        except Exception as error:  # NIXL's exceptions have no common base class.
            # The agent may still have work queued for descriptors that will soon belong to other files.
            self._agent = None
            raise OSError(f"nixl failed with {error}") from None

    def _open_agent(self) -> None:
        module, self._name = self._module, f"files-{secrets.token_hex(8)}"
        config = module.nixlAgentConfig()
        config.useProgThread = config.useListenThread = False
        self._agent = module.nixlAgent(self._name, config)
        self._backends = [self._agent.createBackend("POSIX", {})]
        region = self._rows.ctypes.data, self._rows.nbytes, 0, ""
        self._agent.registerMem(module.nixlRegDList(module.DRAM_SEG, [region]), self._backends)

    def _run_request(self, operation: Any, files: Mapping[int, int]) -> None:
        module, agent, start, size = self._module, self._agent, self._rows.ctypes.data, self._rows.shape[1]
        regions = module.nixlRegDList(module.FILE_SEG, [(0, size, file, "") for file in files.values()])
        agent.registerMem(regions, self._backends)
        in_memory = module.nixlXferDList(module.DRAM_SEG, [(start + row * size, size, 0) for row in files])
        in_files = module.nixlXferDList(module.FILE_SEG, [(0, size, file) for file in files.values()])
        handle = agent.createXferReq(operation, in_memory, in_files, self._name, b"", self._backends)
        agent.postXferReq(handle, b"")
        while (status := agent.getXferStatus(handle)) == module.NIXL_IN_PROG:
            time.sleep(_POLL_S)
        if status != module.NIXL_SUCCESS:
            raise OSError(status)
        agent.releaseXferReq(handle)
        agent.deregisterMem(regions, self._backends)
