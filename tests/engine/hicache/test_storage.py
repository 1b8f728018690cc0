"""The storage back ends, against real files (with and without NIXL) and a real Valkey server."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
import redis
from msgspec.structs import replace

from support.servers.certificates import write_certificate
from support.system import namespaces
from support.system.valkey import PASSWORD, PORT, valkey
from twostroke.common.auth.allowed_peers import ANY_PEER, AllowedPeers
from twostroke.common.config.hicache import parse_redis_path
from twostroke.common.errors import SetupError
from twostroke.common.kv_layout import DRAFT_HEAD, Fingerprint, GroupShape, KvLayout, heads_of
from twostroke.common.page_hashes import page_name
from twostroke.engine.hicache.commands import CopyResult
from twostroke.engine.hicache.storage.base import StorageIo
from twostroke.engine.hicache.storage.file import DiskQuota, FileBackend, PlainIo
from twostroke.engine.hicache.storage.nixl import NixlIo
from twostroke.engine.hicache.storage.redis import RedisBackend, RedisServer
from twostroke.transfer.transports.rdma import imports

LAYOUT = KvLayout(layers=5, kv_heads=2, page_size=2, head_size=4, dtype="float32")
MODEL = Fingerprint("config", "weights", LAYOUT)
HASHES = [sha256(bytes([number])).digest() for number in range(200)]
FORMAT_1 = Path(__file__).with_name("stored_pages")


def pages_of(count):
    return ((np.arange(count * LAYOUT.page_bytes) * 7) % 251).astype(np.uint8).reshape(count, -1)


def part_of(pages, rank, ranks):
    extents = [
        LAYOUT.extent(layer_slice, heads_of(LAYOUT.kv_heads, rank, ranks))
        for layer_slice in LAYOUT.layer_slices
    ]
    return np.hstack([pages[:, start : start + size] for start, size in extents])


def write(open_backend, count=3, first=0):
    return StorageIo(pages_of(count), MODEL, 0, 1, open_backend).write(HASHES[first:][:count], range(count))


def read(open_backend, count=3, rank=0, ranks=1, model=MODEL):
    """Reads pages, and checks the contents of those that the result counts as read."""
    expected = part_of(pages_of(count), rank, ranks)
    host = np.zeros_like(expected)
    result = StorageIo(host, model, rank, ranks, open_backend).read(HASHES[:count], range(count))
    assert (host == expected)[: result.num_pages].all()
    return result


def files_in(folder, kind="plain", limit_bytes=2**30):
    open_io = PlainIo if kind == "plain" else partial(NixlIo, imports.load("nixl", None))
    return partial(FileBackend, folder, limit_bytes, open_io)


def redis_at(url=f"redis://127.0.0.1:{PORT}/1", password=PASSWORD, allowed=ANY_PEER, ca_certs=None):
    return RedisServer(parse_redis_path(url), password, allowed, ca_certs)


@pytest.fixture
def namespace():
    with namespaces.private() as namespace:
        yield namespace


SYSTEM_STORES = [pytest.param(kind, marks=pytest.mark.system) for kind in ("nixl", "redis")]


@pytest.fixture(params=["plain", *SYSTEM_STORES])
def store(request, tmp_path):
    """Yields a function that opens the back end, and functions that list, get and set its raw records."""
    if request.param != "redis":
        with request.getfixturevalue("namespace").entered() if request.param == "nixl" else nullcontext():
            yield (
                files_in(tmp_path, request.param),
                lambda: tmp_path.glob("*/*"),
                Path.read_bytes,
                Path.write_bytes,
            )
        return
    with valkey(request.getfixturevalue("namespace")) as (_, client):
        yield (
            partial(RedisBackend, redis_at(f"redis://127.0.0.1:{PORT}")),
            client.keys,
            client.get,
            client.set,
        )


def test_a_draft_heads_kv_is_stored_with_its_page_and_shared_between_tp_sizes(tmp_path):
    """The model has one layer, so only their numbers tell its records from those of the head."""
    layout = replace(LAYOUT, layers=1, draft_head=LAYOUT.attention_shape(4, LAYOUT.head_size))
    model = Fingerprint("config", "weights", layout, draft_head="MTP")
    whole = np.random.default_rng(0).integers(256, size=(3, layout.page_bytes), dtype=np.uint8)
    StorageIo(whole, model, 0, 1, files_in(tmp_path)).write(HASHES[:3], range(3))

    def read_on(rank):
        host = np.zeros((3, layout.per_rank(4).page_bytes), np.uint8)
        return StorageIo(host, model, rank, 4, files_in(tmp_path)).read(HASHES[:3], range(3)).num_pages, host

    for rank in range(4):
        parts = [
            layout.extent(range(1), heads_of(layout.shape_of(n).heads, rank, 4), n) for n in (0, DRAFT_HEAD)
        ]
        count, host = read_on(rank)
        assert count == 3 and (host == np.hstack([whole[:, at : at + size] for at, size in parts])).all()
    last_head_of_page_1 = whole[1, -layout.draft_head.head_bytes :].tobytes()
    (record,) = (path for path in tmp_path.glob("*/*") if path.read_bytes().endswith(last_head_of_page_1))
    record.unlink()
    assert [read_on(rank)[0] for rank in range(4)] == [3, 3, 3, 1]


def test_groups_of_different_shapes_are_shared_between_tp_sizes(store):
    open_backend, records, get, put = store
    layout = replace(LAYOUT, groups=(LAYOUT.attention_shape(2, 4), GroupShape(8, 12, state_pages=3)))
    model, groups = Fingerprint("config", "weights", layout), [0, 1, 1, 0, 1]
    names, whole = list(map(page_name, HASHES, groups)), pages_of(len(groups))

    def read_on(rank, ranks):
        host = np.zeros((len(groups), layout.per_rank(ranks).page_bytes), np.uint8)
        result = StorageIo(host, model, rank, ranks, open_backend).read(names, range(len(groups)))
        for page, original, group in zip(host[: result.num_pages], whole, groups, strict=False):
            heads = heads_of(layout.shape_of(group).heads, rank, ranks)
            extents = [layout.extent(layer_slice, heads, group) for layer_slice in layout.layer_slices]
            expected = b"".join(original[start : start + size].tobytes() for start, size in extents)
            assert page.tobytes() == expected.ljust(len(page), b"\0")
        return result

    StorageIo(whole, model, 0, 1, open_backend).write(names, range(len(groups)))
    assert sorted(len(get(record)) - 104 for record in records()) == [5 * 12] * 24 + [5 * 64] * 4
    assert [read_on(*place) for place in ((0, 1), (1, 2), (5, 8))] == [CopyResult(5)] * 3
    StorageIo(whole, model, 0, 1, open_backend).remove(names[2:3])
    assert read_on(0, 1) == CopyResult(2)
    for record in list(records()):
        put(record, get(record)[: 104 + 5 * 12])  # This cuts short only the records of group 0.
    assert read_on(0, 1) == CopyResult(0, is_damaged=True)


def test_pages_are_shared_between_tp_sizes_but_not_between_models(store):
    open_backend, records, *_ = store
    for rank in range(2):
        assert (
            StorageIo(part_of(pages_of(3), rank, 2), MODEL, rank, 2, open_backend)
            .write(HASHES[:3], range(3))
            .num_pages
            == 3
        )
    assert len(list(records())) == 3 * LAYOUT.kv_heads
    for rank, ranks in (0, 1), (1, 2), (1, 4), (2, 4):
        assert read(open_backend, 5, rank, ranks) == CopyResult(3)
    assert read(open_backend, model=Fingerprint("config", "other weights", LAYOUT)) == CopyResult(0)


def test_a_damaged_record_is_a_miss_and_is_written_again(store):
    open_backend, records, get, put = store
    write(open_backend, 1)
    others = set(records())
    write(open_backend, 2)
    name = min(set(records()) - others)
    write(open_backend)
    good = get(name)
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in (0, 8, 30, 60, 90, len(good) - 1)]
    for bad in b"", good[:-1], good + b"x", bytes(len(good)), get(min(others)), *flipped:
        put(name, bad)
        assert read(open_backend) == CopyResult(1, is_damaged=True)
        assert read(open_backend) == CopyResult(1)
        assert write(open_backend) == read(open_backend) == CopyResult(3)


DAMAGES = {
    "emptied": lambda record: b"",
    "truncated": lambda record: record[:-1],
    "one flipped bit": lambda record: record[:-1] + bytes([record[-1] ^ 1]),
}


@pytest.mark.parametrize("ranks", [1, 2])
def test_one_write_repairs_every_damaged_record_even_those_that_no_read_has_reached(store, ranks):
    open_backend, records, get, put = store
    write(open_backend, 50)
    good = {name: get(name) for name in records()}
    for damage, stride in itertools.product(DAMAGES.values(), (1, 3)):
        for name in list(good)[::stride]:
            put(name, damage(good[name]))
        for rank in range(ranks):
            StorageIo(part_of(pages_of(50), rank, ranks), MODEL, rank, ranks, open_backend).write(
                HASHES[:50], range(50)
            )
        assert {name: get(name) for name in records()} == good


def test_an_intact_record_is_not_written_again(tmp_path):
    write(files_in(tmp_path))
    inodes = {path: path.stat().st_ino for path in tmp_path.glob("*/*")}
    write(files_in(tmp_path))
    assert {path: path.stat().st_ino for path in tmp_path.glob("*/*")} == inodes


def test_a_page_stored_in_format_1_can_still_be_read(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path / "pages")
    assert read(files_in(tmp_path / "pages"), 1) == CopyResult(1)


def test_writers_keep_one_folder_within_its_limit_and_leave_other_files_alone(tmp_path):
    limit_bytes = 40 * 4096
    (tmp_path / "00").mkdir()
    (foreign := tmp_path / "00" / "notes.txt").write_bytes(bytes(2 * limit_bytes))

    def keep_writing(writer):
        for first in range(writer * 60, writer * 60 + 60, 3):
            write(files_in(tmp_path, limit_bytes=limit_bytes), 3, first)
            with DiskQuota(tmp_path, 0).locked():
                assert len(list(tmp_path.glob("*/*.pa*"))) <= 40

    for _ in range(2):
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(keep_writing, range(3)))
        assert len(list(tmp_path.glob("*/*.page"))) > 20 and foreign.exists()
        (tmp_path / "twostroke.ledger").unlink()


def test_a_ledger_that_is_a_link_is_refused(tmp_path):
    (foreign := tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "twostroke.ledger").symlink_to(foreign)
    with pytest.raises(OSError, match="ledger"):
        write(files_in(tmp_path))
    assert foreign.read_text() == "mine"


def test_the_least_recently_used_file_is_evicted_first(tmp_path):
    keys = [f"{number:064x}" for number in range(9)]  # all in one subfolder
    store = files_in(tmp_path, limit_bytes=8 * 4096)(pages_of(8))
    store.write(keys[:8])
    for age, path in enumerate(sorted(tmp_path.glob("*/*"))):
        os.utime(path, (age, age))
    store.read(keys[:1])
    store.write(keys[8:])
    assert store.refresh(keys) == [True, False, *[True] * 7]


def test_a_killed_writer_leaves_no_record_holds_no_lock_and_leaks_no_space(tmp_path):
    script = f"""
import os, pathlib, numpy
from twostroke.engine.hicache.storage.file import FileBackend, PlainIo
os.replace = lambda *_: os.kill(os.getpid(), 9)
FileBackend(pathlib.Path({str(tmp_path)!r}), 2**20, PlainIo, numpy.ones((1, 99), "u1")).write(["0" * 64])
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert [path.suffix for path in tmp_path.glob("*/*")] == [".part"]
    store = files_in(tmp_path, limit_bytes=4096)(np.ones((1, 99), "u1"))
    assert store.read(["0" * 64]) == []
    store.write(["0" * 64])
    assert [path.suffix for path in tmp_path.glob("*/*")] == [".page"]


@pytest.mark.system
@pytest.mark.parametrize("kind", ["plain", "nixl"])
def test_a_full_disk_fails_the_whole_write_and_can_still_be_read(tmp_path, namespace, kind):
    namespace.run("mount", "-t", "tmpfs", "-o", "size=40k", "tmpfs", tmp_path)
    with namespace.entered():
        write(open_backend := files_in(tmp_path, kind))
        with pytest.raises(OSError, match="No space left"):
            write(open_backend, 6)
        assert read(open_backend, 6) == CopyResult(3) and not list(tmp_path.glob("*/*.part"))


@pytest.mark.system
def test_nixl_recovers_after_a_failed_batch(tmp_path):
    io = NixlIo(imports.load("nixl", None), rows := pages_of(1))
    with open(tmp_path / "file", "w+b") as file:
        with pytest.raises(OSError, match="nixl failed"):
            io.transfer({0: file.fileno()}, is_write=False)
        io.transfer({0: file.fileno()}, is_write=True)
        assert file.read() == rows.tobytes()


@pytest.mark.system
def test_an_unusable_redis_server_gives_an_error_that_says_why(namespace):
    with valkey(namespace) as (_, client):
        for password in ("wrong", None):
            with pytest.raises(SetupError, match="TWOSTROKE_REDIS_PASSWORD"):
                redis_at(password=password).connect()
        with pytest.raises(SetupError, match="not among --allowed-peers"):
            redis_at(allowed=AllowedPeers.parse("127.0.0.2")).connect()
        client.config_set("maxmemory", 0)
        with pytest.raises(OSError, match="set its maxmemory"):
            write(partial(RedisBackend, redis_at()))
        client.config_set("maxmemory", 1)
        with pytest.raises(OSError, match="maxmemory"):
            write(partial(RedisBackend, redis_at()))


WITHOUT_CONFIG = ("--rename-command", "CONFIG", "")
RECORD_BYTES = 2**16


@pytest.mark.system
@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-lru", "volatile-lfu", "volatile-ttl"])
def test_a_full_redis_server_evicts_old_pages_for_new_ones(namespace, policy):
    limits = ("--maxmemory", "4mb", "--maxmemory-policy", policy)
    with valkey(namespace, *limits, *WITHOUT_CONFIG) as (_, client):
        foreign = ["another application's", "twostroke:notes"]
        client.mset(dict.fromkeys(foreign, "mine"))
        old_keys = [f"twostroke:{number:064x}" for number in range(1000, 1100)]
        with contextlib.suppress(redis.OutOfMemoryError):  # as a release that sets no TTL fills it
            for key in old_keys:
                client.set(key, bytes(RECORD_BYTES))
        store = RedisBackend(redis_at(f"redis://127.0.0.1:{PORT}"), np.ones((1, RECORD_BYTES), np.uint8))
        for number in range(300):
            store.write([f"{number:064x}"])
        assert store.read([f"{299:064x}"]) == [RECORD_BYTES]
        assert client.info("stats")["evicted_keys"] > 200
        assert client.info("memory")["maxmemory_policy"] == policy
        if policy.startswith("volatile"):
            assert [client.ttl(key) for key in foreign] == [-1, -1]
            assert -1 not in map(client.ttl, old_keys)


@pytest.mark.system
def test_a_redis_server_that_never_evicts_or_hides_its_limit_is_refused(namespace):
    blind_user = ("--user", "blind", "on", f">{PASSWORD}", "~*", "+@all", "-info")
    with valkey(namespace, "--maxmemory-policy", "noeviction", *WITHOUT_CONFIG, *blind_user):
        with pytest.raises(SetupError, match=r"maxmemory-policy noeviction.*set the policy to allkeys-lru"):
            redis_at().connect()
        with pytest.raises(SetupError, match="must let this user run INFO"):
            redis_at(f"redis://blind@127.0.0.1:{PORT}").connect()


@pytest.mark.system
def test_a_password_that_the_server_echoes_is_kept_out_of_the_error(namespace):
    with valkey(namespace, "--rename-command", "AUTH", "") as (_, client):
        client.config_set("requirepass", "")
        with pytest.raises(OSError, match="AUTH") as raised:
            redis_at().connect()
    assert PASSWORD in str(raised.value.__context__) and PASSWORD not in str(raised.value)


@pytest.mark.system
def test_redis_over_tls_needs_a_trusted_certificate(namespace, tmp_path):
    certificate, key = write_certificate(tmp_path).values()
    tls = ("--tls-port", PORT + 1, "--tls-cert-file", certificate, "--tls-key-file", key)
    with valkey(namespace, *tls, "--tls-auth-clients", "no"):
        url = f"rediss://default@127.0.0.1:{PORT + 1}/2"
        open_backend = partial(RedisBackend, redis_at(url, ca_certs=str(certificate)))
        assert write(open_backend) == read(open_backend) == CopyResult(3)
        with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
            redis_at(url).connect()
