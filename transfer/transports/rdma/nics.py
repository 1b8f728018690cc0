"""Reads this host's RDMA NICs from sysfs, and chooses those that a rank uses.

`--disaggregation-ib-device` is a comma-separated list of NICs, or a JSON map from GPU numbers to such lists,
inline or in a file. Without the flag, a rank uses the NICs that are closest to its GPU. The `root` arguments
let tests supply their own sysfs tree.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import msgspec

from ....common.errors import SetupError

FLAG = "--disaggregation-ib-device"
ROOT = Path("/")


@dataclass(frozen=True)
class PciLocation:
    """A device's position in the PCI tree."""

    bridges: tuple[str, ...]  # from the root complex down to the device itself
    numa_node: int  # -1 if unknown

    def nearness(self, other: "PciLocation") -> tuple[int, bool]:
        """Returns a key that grows with closeness: the shared bridges, then a shared NUMA node."""
        shared = takewhile(bool, map(str.__eq__, self.bridges, other.bridges))
        return len(list(shared)), self.numa_node == other.numa_node


@dataclass(frozen=True)
class Nic:
    """One RDMA NIC, whether or not it is usable."""

    name: str
    port: int  # the first active port
    link_layer: str  # InfiniBand, or Ethernet for RoCE
    gbit_per_s: float
    location: PciLocation
    problem: str | None  # why the NIC cannot be used


@dataclass(frozen=True)
class Gpu:
    number: int  # its index among the visible GPUs
    pci_address: str  # such as 0000:1b:00.0


def list_nics(root: Path = ROOT) -> list[Nic]:
    return [_read_nic(folder, root) for folder in sorted((root / "sys/class/infiniband").glob("*"))]


def usable_nics(root: Path = ROOT) -> list[Nic]:
    return [nic for nic in list_nics(root) if nic.problem is None]


def choose_nics(ib_device: str | None, gpu: Gpu | None, root: Path = ROOT) -> list[Nic]:
    """Returns the NICs that the flag names, or else the fastest of the NICs closest to the GPU.

    A rank on the CPU gets all usable NICs. The list is empty on a host without RDMA.
    """
    if ib_device is not None:
        return _find(_names_for(_parse(ib_device), gpu), root)
    nics = usable_nics(root)
    if gpu is None or not nics:
        return nics
    location = _locate(root / "sys/bus/pci/devices" / gpu.pci_address)
    scores = [(nic.location.nearness(location), nic.gbit_per_s) for nic in nics]
    return [nic for nic, score in zip(nics, scores, strict=True) if score == max(scores)]


def named_nics(ib_device: str, on_gpu: bool, root: Path = ROOT) -> list[Nic]:
    """Returns every NIC that the flag names for any GPU, or raises `SetupError` if one is unusable."""
    choice = _parse(ib_device)
    if isinstance(choice, dict) and on_gpu:
        return _find([name for names in choice.values() for name in names], root)
    return _find(_names_for(choice, None), root)


def _parse(text: str) -> list[str] | dict[int, list[str]]:
    text = text.strip()
    if text.endswith(".json") or (not text.startswith("{") and "/" in text):
        try:
            text = Path(text).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise SetupError(f"cannot read the file given as {FLAG}: {error}") from None
    elif not text.startswith("{"):
        return _split(text)
    try:
        by_gpu = msgspec.json.decode(text, type=dict[int, str | list[str]])
    except msgspec.DecodeError as error:
        example = '{"0": "mlx5_0", "1": "mlx5_1,mlx5_2"}'
        raise SetupError(f"{FLAG} must map GPU numbers to NICs, as in {example}: {error}") from None
    return {
        gpu: _split(names if isinstance(names, str) else ",".join(names)) for gpu, names in by_gpu.items()
    }


def _split(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(names):
        raise SetupError(f"{FLAG} has an empty name in {text!r}; list NICs as in mlx5_0,mlx5_1")
    return names


def _names_for(choice: list[str] | dict[int, list[str]], gpu: Gpu | None) -> list[str]:
    if isinstance(choice, list):
        return choice
    if gpu is None:
        raise SetupError(f"{FLAG} maps GPUs to NICs, but this worker runs on the CPU; give a comma list")
    if gpu.number not in choice:
        raise SetupError(f"{FLAG} names NICs for the GPUs {sorted(choice)}; add GPU {gpu.number}")
    return choice[gpu.number]


def _find(names: Sequence[str], root: Path) -> list[Nic]:
    known = {nic.name: nic for nic in list_nics(root)}
    for name in names:
        if name not in known:
            present = ", ".join(known) or "no RDMA NIC; drop the flag"
            raise SetupError(f"{FLAG} names {name}, but this host has {present}")
        if problem := known[name].problem:
            raise SetupError(f"{FLAG} names {name}, but {problem}")
    return [known[name] for name in dict.fromkeys(names)]


def _read_nic(folder: Path, root: Path) -> Nic:
    numbers = sorted(int(port.name) for port in (folder / "ports").glob("[0-9]*"))
    active = [number for number in numbers if _read(folder / f"ports/{number}/state").endswith(": ACTIVE")]
    port = (active or numbers or [1])[0]
    link_layer = _read(folder / f"ports/{port}/link_layer")
    nodes = [
        root / "dev/infiniband" / verbs.name
        for verbs in (root / "sys/class/infiniband_verbs").glob("uverbs*")
        if _read(verbs / "ibdev") == folder.name
    ]
    problem = None
    if not active:
        problem = "none of its ports is active; check its cable and its switch"
    elif link_layer not in ("InfiniBand", "Ethernet"):
        problem = f"its link layer is {link_layer or 'unknown'}, and only InfiniBand and RoCE are supported"
    elif not any(node.exists() for node in nodes):
        problem = "it has no device in /dev/infiniband; load ib_uverbs, or give the container that folder"
    rate = _read(folder / f"ports/{port}/rate").partition(" ")[0]
    return Nic(folder.name, port, link_layer, float(rate or 0), _locate(folder / "device"), problem)


def _locate(device: Path) -> PciLocation:
    parts = device.resolve().parts
    bridges = parts[parts.index("devices") + 1 :] if device.exists() and "devices" in parts else ()
    return PciLocation(bridges, int(_read(device / "numa_node") or -1))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
