"""What a child process tells its parent while it starts: one JSON line a report, on a pipe."""

import msgspec

from ..common.messages import WorkerInfo


class Progress(msgspec.Struct, tag=True):
    text: str


class EngineReady(msgspec.Struct, tag=True):
    info: WorkerInfo


class Fatal(msgspec.Struct, tag=True):
    """A `SetupError`. The child then exits with a non-zero status, and prints nothing itself."""

    message: str


Report = Progress | EngineReady | Fatal
