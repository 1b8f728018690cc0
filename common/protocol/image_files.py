"""Sends a prompt's image files over the token socket as messages of their own, ahead of its `Submit`.

A few photos exceed the size limit of one message. And after a failover each of a request's samples has its
own `Submit`, which must not repeat the files.

Each end of a connection remembers the files that were sent since the last `Ping`. Both ends see the same
messages in the same order, so the sender knows what the engine holds without asking.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from .engine import Ping, Submit, ToEngine
from .images import ImageFile


def without_files(submit: Submit) -> Submit:
    """Returns the request with its images' positions and hashes, but not their data."""
    if not submit.images:
        return submit
    return replace(submit, images=tuple(replace(image, data=None) for image in submit.images))


class ImageFileSender:
    """Splits the files off each `Submit`. `EngineClient` has one for each connection."""

    def __init__(self) -> None:
        self._sent_hashes: set[bytes] = set()

    def split(self, message: ToEngine) -> Iterator[ToEngine]:
        """Yields the messages to send in place of this one."""
        if isinstance(message, Ping):
            self._sent_hashes.clear()
        elif isinstance(message, Submit):
            for image in message.images:
                if image.data is not None and image.hash not in self._sent_hashes:
                    self._sent_hashes.add(image.hash)
                    yield ImageFile(image.hash, image.data)
            message = without_files(message)
        yield message


class ImageFileReceiver:
    """Puts the files back into each `Submit`. An engine has one, for all of its clients."""

    def __init__(self) -> None:
        self._files: dict[bytes, dict[bytes, bytes]] = {}  # by client, and then by hash

    def add(self, client: bytes, file: ImageFile) -> None:
        self._files.setdefault(client, {})[file.hash] = file.data

    def restore(self, client: bytes, submit: Submit) -> Submit:
        if not (submit.images and (files := self._files.get(client))):
            return submit
        images = (replace(image, data=files.get(image.hash, image.data)) for image in submit.images)
        return replace(submit, images=tuple(images))

    def forget(self, client: bytes) -> None:
        """Drops a client's files, when it sends a `Ping` or is dropped. Its requests keep theirs."""
        self._files.pop(client, None)
