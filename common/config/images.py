"""The settings for the images in requests. They apply on the router or worker that receives the request."""

import ipaddress
from dataclasses import dataclass

from ..errors import SetupError
from ..protocol.images import MAX_IMAGES
from .base import Group, Settings


@dataclass(frozen=True, kw_only=True)
class ImageSettings(Settings):
    """Where images may come from, and how many of them a server holds."""

    allowed_media_domains: tuple[str, ...] = Group.SECURITY.setting(
        "Fetch images only from these hosts (default: any host with a public address)", ()
    )
    allowed_media_networks: tuple[str, ...] = Group.SECURITY.setting(
        "The loopback, private or link-local addresses and CIDR networks from which images may be fetched", ()
    )
    allowed_local_media_path: tuple[str, ...] = Group.SECURITY.setting(
        "The folders from which requests may read image files", (), aliases=("--allowed-local-media-paths",)
    )
    media_url_timeout: float = Group.TIMEOUTS.setting(
        "Seconds in which an image must be fetched, redirects included", 5.0, low=0.001
    )
    max_images_per_request: int = Group.API.setting(
        "The most images in one request", MAX_IMAGES, low=0, high=MAX_IMAGES
    )
    image_memory_mb: float = Group.API.setting(
        "The memory for the images of open requests, in MB; a request beyond it gets a 429", 2048.0, low=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for entry in self.allowed_media_networks:
            try:
                ipaddress.ip_network(entry)
            except ValueError:
                kinds = "IP addresses and networks such as 10.0.0.0/8"
                raise SetupError(f"--allowed-media-networks takes {kinds}, not {entry!r}") from None
        for entry in self.allowed_media_domains:
            if not entry or set(entry) & set("/*@, ") or entry.count(":") == 1:
                raise SetupError(f"--allowed-media-domains takes hosts such as example.com, not {entry!r}")
        if "" in self.allowed_local_media_path:  # an unset shell variable must not open the working folder
            raise SetupError("--allowed-local-media-path takes folders, not an empty text")
