"""Reads and writes a batch of files at once, through NIXL's POSIX back end."""

import secrets
import time
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from .base import Rows

_POLL_S = 0.0002


class NixlIo:
    """Has an agent of its own, with which the rows are registered once. It opens no port."""

    def __init__(self, module: ModuleType, rows: Rows) -> None:
        self._module = module
        self._rows = rows
        self._agent: tuple[Any, list[Any]] | None = None  # and its back end
        self._move(module.NIXL_READ, {})

    def read(self, files: Mapping[int, int]) -> None:
        self._move(self._module.NIXL_READ, files)

    def write(self, files: Mapping[int, int]) -> None:
        self._move(self._module.NIXL_WRITE, files)

    def _move(self, operation: Any, files: Mapping[int, int]) -> None:
        try:
            self._agent = self._agent or self._open()
            if files:
                self._transfer(*self._agent, operation, files)
        except Exception as error:  # NIXL's exceptions share no base of their own
            # It may still have work queued for descriptors that will soon be those of other files.
            self._agent = None
            raise OSError(f"nixl failed with {error}") from None

    def _open(self) -> tuple[Any, list[Any]]:
        module, self._name = self._module, f"files-{secrets.token_hex(8)}"
        config = module.nixlAgentConfig()
        config.useProgThread = config.useListenThread = False
        agent = module.nixlAgent(self._name, config)
        backends = [agent.createBackend("POSIX", {})]
        region = self._rows.ctypes.data, self._rows.nbytes, 0, ""
        agent.registerMem(module.nixlRegDList(module.DRAM_SEG, [region]), backends)
        return agent, backends

    def _transfer(self, agent: Any, backends: list[Any], operation: Any, files: Mapping[int, int]) -> None:
        module, start, size = self._module, self._rows.ctypes.data, self._rows.shape[1]
        regions = module.nixlRegDList(module.FILE_SEG, [(0, size, file, "") for file in files.values()])
        agent.registerMem(regions, backends)
        ours = module.nixlXferDList(module.DRAM_SEG, [(start + row * size, size, 0) for row in files])
        theirs = module.nixlXferDList(module.FILE_SEG, [(0, size, file) for file in files.values()])
        handle = agent.createXferReq(operation, ours, theirs, self._name, b"", backends)
        agent.postXferReq(handle, b"")
        while (status := agent.getXferStatus(handle)) == module.NIXL_IN_PROG:
            time.sleep(_POLL_S)
        if status != module.NIXL_SUCCESS:
            raise OSError(status)
        agent.releaseXferReq(handle)
        agent.deregisterMem(regions, backends)
