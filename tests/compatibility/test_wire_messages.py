"""Routers and workers must exchange messages with those of release 0.1.0 during a rolling upgrade.

Each recorded sample has the bytes that the release encoded, and the values that they stand for. New optional
fields pass, since the release ignores them. If you rename a field of a struct that is sent as an array, its
position still matters and its name does not, so rename it in the recorded `values`.
"""

import json
import typing
from pathlib import Path

import msgspec
import pytest

from support.struct_samples import by_field_name, sample_of, without_additions
from twostroke.common.protocol.engine import FromEngine, Logprobs, ToEngine
from twostroke.common.protocol.registration import Registration
from twostroke.common.protocol.worker_info import WorkerInfo
from twostroke.transfer.bootstrap import Route, _BootId
from twostroke.transfer.protocol import Envelope
from twostroke.transfer.transports.rdma.base import EngineMetadata
from twostroke.transfer.transports.rdma.mooncake import _Details

# The type that each channel carries, and its encoding.
CHANNELS = {
    "to an engine": (ToEngine, msgspec.msgpack),
    "from an engine": (FromEngine, msgspec.msgpack),
    "hand-off control": (Envelope, msgspec.msgpack),
    "transport contact": (EngineMetadata, msgspec.msgpack),
    "mooncake details": (_Details, msgspec.msgpack),
    "GET /server_info": (WorkerInfo, msgspec.json),
    "GET /route": (Route, msgspec.json),
    "GET /boot_id": (_BootId, msgspec.json),
    "POST /register": (Registration, msgspec.json),
}
RECORDED = Path(__file__).parent / "recorded" / "wire_messages.jsonl"


def recorded_samples(channel):
    """Returns the bytes and the values of each sample."""
    samples = [json.loads(line) for line in RECORDED.read_text().splitlines()]
    found = [(bytes.fromhex(each["hex"]), each["values"]) for each in samples if each["channel"] == channel]
    assert found, f"no sample was recorded for {channel}"
    return found


@pytest.mark.parametrize("channel", CHANNELS)
def test_the_bytes_of_the_release_decode_to_the_same_values(channel):
    message_type, encoding = CHANNELS[channel]
    for data, values in recorded_samples(channel):
        decoded = by_field_name(encoding.decode(data, type=message_type), raw_type=Logprobs)
        assert without_additions(decoded, values) == values


@pytest.mark.parametrize("channel", CHANNELS)
def test_messages_are_encoded_with_the_tags_names_and_positions_of_the_release(channel):
    message_type, encoding = CHANNELS[channel]
    for data, _ in recorded_samples(channel):
        encoded = encoding.encode(encoding.decode(data, type=message_type))
        assert without_additions(encoding.decode(encoded), encoding.decode(data)) == encoding.decode(data)


def messages_of(message_type):
    """Yields each kind of message once with only its required fields, and twice with all of its fields."""
    if message_type is Envelope:
        for body in messages_of(typing.get_type_hints(Envelope)["body"]):
            yield Envelope("sender's boot id", "receiver's boot id", body)
        return
    for cls in typing.get_args(message_type) or [message_type]:
        yield from (sample_of(cls, variant) for variant in (None, 0, 1))


if __name__ == "__main__":
    lines = []
    for name, (kind, codec) in CHANNELS.items():
        for message in messages_of(kind):
            sample = {"channel": name, "values": by_field_name(message), "hex": codec.encode(message).hex()}
            lines.append(json.dumps(sample) + "\n")
    RECORDED.write_text("".join(dict.fromkeys(lines)))
