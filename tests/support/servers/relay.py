"""A TCP proxy between two of a test's own processes, which can stall, cut or corrupt the forwarded bytes."""

import contextlib
import socket
import threading


class Relay:
    """Forwards each connection on `port` to `target`. Faults apply only in the direction of the target."""

    def __init__(self, target, listen_on=("127.0.0.1", 0)):
        self.forwarded = 0  # bytes towards the target, over all connections
        self.connections = 0
        self.stall_at = None  # holds the stream at this count until `resume`
        self.zeroed = range(0)  # these bytes arrive as zeros
        self._resumed = threading.Event()
        self._target = target
        self._sockets = []
        self._listener = socket.create_server(listen_on)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def stalled(self):
        return self.forwarded == self.stall_at

    def stall_after(self, size):
        """Stops forwarding after `size` more bytes, until `resume`."""
        self._resumed.clear()
        self.stall_at = self.forwarded + size

    def resume(self):
        self.stall_at = None
        self._resumed.set()

    def cut(self):
        """Closes every open connection. New connections are still accepted."""
        sockets, self._sockets = self._sockets, []
        for sock in sockets:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            sock.close()
        self.resume()

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                try:
                    far = socket.create_connection(self._target)
                except ConnectionError:
                    near.close()
                    continue
                for sock in (near, far):  # or each small write waits 40 ms for an acknowledgement
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.connections += 1
                self._sockets += [near, far]
                threading.Thread(target=self._forward, args=(near, far), daemon=True).start()
                threading.Thread(target=self._answer, args=(far, near), daemon=True).start()

    def _forward(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65_536):
                while data:
                    stall_at = self.stall_at
                    if stall_at == self.forwarded:
                        self._resumed.wait()
                        continue
                    size = len(data) if stall_at is None else min(len(data), stall_at - self.forwarded)
                    part, data = bytearray(data[:size]), data[size:]
                    start, stop = (
                        min(max(at - self.forwarded, 0), size) for at in (self.zeroed.start, self.zeroed.stop)
                    )
                    part[start:stop] = bytes(stop - start)
                    sink.sendall(part)
                    self.forwarded += size
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    @staticmethod
    def _answer(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65_536):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
