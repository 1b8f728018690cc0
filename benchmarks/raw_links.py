"""Calls each transport's library directly, as the baseline for `transports.py`.

The sender and the receiver each create a link. The sender passes the receiver's `contact` to `connect`, which
returns a function that transfers all the ranges once.
"""

import secrets
import socket
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twostroke.transfer.transports.interface import ByteRange
from twostroke.transfer.transports.rdma import imports

HOST = "127.0.0.1"
Move = Callable[[], None]


def _cuda_major_version(pool: Tensor) -> int | None:
    return int((torch.version.cuda or "0").partition(".")[0]) if pool.is_cuda else None


class RawSocket:
    """A plain TCP socket. It transfers host memory, even if the pool is on a GPU."""

    def __init__(self, pool: Tensor, path: str, ranges: list[ByteRange]) -> None:
        self._bytes, self._ranges = pool.cpu().numpy().data, ranges
        listener = socket.create_server((HOST, 0))
        self.contact: list[Any] = [listener.getsockname()[1]]
        threading.Thread(target=self._receive, args=(listener,), daemon=True).start()

    def connect(self, contact: list[Any]) -> Move:
        sock = socket.create_connection((HOST, contact[0]))

        def move() -> None:
            for source, _, size in self._ranges:
                sock.sendall(self._bytes[source : source + size])
            sock.recv(1)

        return move

    def _receive(self, listener: socket.socket) -> None:
        sock, _ = listener.accept()
        while True:
            for _, target, size in self._ranges:
                if sock.recv_into(self._bytes[target : target + size], size, socket.MSG_WAITALL) < size:
                    return
            sock.sendall(b"Y")


class RawMooncake:
    """Mooncake's transfer engine. Start our transport first, since it selects the path in the environment."""

    def __init__(self, pool: Tensor, path: str, ranges: list[ByteRange]) -> None:
        self._engine = imports.load("mooncake", _cuda_major_version(pool)).TransferEngine()
        self._base, self._ranges = pool.data_ptr(), ranges
        protocol = "nvlink_intra" if path == "nvlink" else path
        assert self._engine.initialize(HOST, "P2PHANDSHAKE", protocol, "") == 0
        assert self._engine.register_memory(self._base, pool.nbytes) == 0
        self.contact: list[Any] = [f"{HOST}:{self._engine.get_rpc_port()}", self._base]

    def connect(self, contact: list[Any]) -> Move:
        session, base = contact
        columns = (np.array(self._ranges) + np.array([self._base, base, 0])).T.tolist()

        def move() -> None:
            assert self._engine.batch_transfer_sync_write(session, *columns) == 0

        return move


class RawNixl:
    """A NIXL agent. Its progress thread sleeps, which is faster than the default on a machine
    with few cores.
    """

    def __init__(self, pool: Tensor, path: str, ranges: list[ByteRange]) -> None:
        self._nixl = nixl = imports.load("nixl", _cuda_major_version(pool))
        self._base, self._ranges, self._gpu = pool.data_ptr(), ranges, pool.device.index or 0
        self._kind = nixl.VRAM_SEG if pool.is_cuda else nixl.DRAM_SEG
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, 100_000
        self._agent = nixl.nixlAgent(secrets.token_hex(8), config)
        self._backends = [self._agent.createBackend("UCX", {})]
        region = self._base, pool.nbytes, self._gpu, ""
        self._agent.registerMem(nixl.nixlRegDList(self._kind, [region]), self._backends)
        self.contact: list[Any] = [self._agent.getLocalMD().hex(), self._base]

    def connect(self, contact: list[Any]) -> Move:
        nixl, agent = self._nixl, self._agent
        peer = agent.loadRemoteMD(bytes.fromhex(contact[0]))
        ours, theirs = (
            nixl.nixlXferDList(
                self._kind, [(base + each[side], each.size, self._gpu) for each in self._ranges]
            )
            for side, base in enumerate((self._base, contact[1]))
        )

        def move() -> None:
            handle = agent.createXferReq(nixl.NIXL_WRITE, ours, theirs, peer, b"", self._backends)
            status = agent.postXferReq(handle, b"")
            while status == nixl.NIXL_IN_PROG:
                status = agent.getXferStatus(handle)
            assert status == nixl.NIXL_SUCCESS
            agent.releaseXferReq(handle)

        return move


RAW_LINKS: dict[str, type[RawSocket | RawMooncake | RawNixl]] = {
    "tcp": RawSocket,
    "mooncake": RawMooncake,
    "nixl": RawNixl,
}
