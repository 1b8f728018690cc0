"""Upgrades a running cluster from an older release to this checkout, and counts failed and wrong answers.

The older release starts a router, two prefill workers and two decode workers on the CPU, with a tiny float32
model. Clients send greedy requests without a pause and without retries, while each process in turn is
replaced: its successor starts and joins, and then it gets a SIGTERM and drains. Every answer must equal the
one that the older release gave before the upgrade. The exit status is 1 if any request fails or differs.

    python -m benchmarks.rolling_upgrade COMMIT_OR_FOLDER --order workers-first
"""

import argparse
import http.client
import itertools
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from .servers import SPLIT, TWOSTROKE, Server, serving

REPOSITORY = Path(__file__).resolve().parents[1]
ORDERS = ("workers-first", "router-first")
ROLES = ("prefill", "decode", "prefill", "decode")
WORKER_FLAGS = ("--device", "cpu", "--dtype", "float32", "--cpu-threads", "1", "--max-total-tokens", "8192")
VOCAB_SIZE = 256
OUTPUT_TOKENS = 24
TIMEOUT_S = 120


def write_model(folder: Path) -> None:
    """Writes a tiny Llama. Its weights are large, so that every output token depends on the whole prompt."""
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig.from_dict(shape | {"vocab_size": VOCAB_SIZE, "initializer_range": 0.2})
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)  # type: ignore[no-untyped-call]
    vocabulary = {piece: index for index, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)  # type: ignore[no-untyped-call]


def command_for(release: str, import_folder: Path) -> tuple[str, ...]:
    """Returns the `twostroke` command of a checkout or a commit. It uses the installed libraries."""
    import_folder.mkdir()
    package = import_folder / "twostroke"
    if (Path(release) / "__main__.py").exists():
        package.symlink_to(Path(release).resolve())
    else:
        git = ["git", "-C", str(REPOSITORY), "archive", "--prefix=twostroke/", "--end-of-options", release]
        archive = subprocess.run(git, capture_output=True)
        if archive.returncode:
            sys.exit(
                f"{release!r} is neither a checkout of Twostroke nor a commit: {archive.stderr.decode()}"
            )
        subprocess.run(["tar", "-x", "-C", str(import_folder)], input=archive.stdout, check=True)
    return "env", f"PYTHONPATH={import_folder}", *TWOSTROKE


def call(url: str, body: object = None, method: str | None = None) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"}, method=method)
    with urllib.request.urlopen(request, timeout=TIMEOUT_S) as response:
        return bytes(response.read())


def generate(router_url: str, prompt: list[int], stream: bool = False, salt: str | None = None) -> list[int]:
    """Returns the greedy output tokens. A stream that holds an error or ends early raises a ValueError."""
    sampling = {"temperature": 0, "max_new_tokens": OUTPUT_TOKENS, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, "stream": stream, "cache_salt": salt}
    reply = call(f"{router_url}/generate", body)
    if stream:
        events = [line.removeprefix(b"data: ") for line in reply.splitlines() if line.startswith(b"data: ")]
        if len(events) < 2 or events[-1] != b"[DONE]":
            raise ValueError(f"the stream ended early with {reply[-300:]!r}")
        reply = events[-2]  # each event repeats all the tokens so far
    answer = json.loads(reply)
    if "error" in answer:
        raise ValueError(f"the reply holds the error {answer['error']}")
    return list(answer["output_ids"])


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {TIMEOUT_S} s for {what}")
        time.sleep(0.1)


class Load:
    """Closed-loop clients that compare each answer with the one from before the upgrade."""

    def __init__(self, router_url: str) -> None:
        self.router_url = router_url
        self.outcomes: list[str] = []  # "right", "wrong" or "failed" for each request
        self._urls_in_use: dict[int, str] = {}  # by client
        self._stopped = threading.Event()
        rng = random.Random(0)
        prompts = [rng.choices(range(VOCAB_SIZE), k=length) for length in (5, 16, 33, 70, 150, 300)]
        self._cases = [(prompt, generate(router_url, prompt)) for prompt in prompts]

    @contextmanager
    def running(self, clients: int) -> Iterator[None]:
        with ThreadPoolExecutor(clients) as threads:
            futures = [threads.submit(self._run_client, client) for client in range(clients)]
            try:
                yield
            finally:
                self._stopped.set()
        for future in futures:
            future.result()

    def move_to(self, router_url: str) -> None:
        """Sends new requests to another router, and returns once every client has moved."""
        self.router_url = router_url
        wait_until(lambda: {*self._urls_in_use.values()} == {router_url}, "the clients to move")

    def wait_for_requests(self, count: int) -> None:
        target = len(self.outcomes) + count
        wait_until(lambda: len(self.outcomes) >= target, f"{count} more requests to end")

    def _run_client(self, client: int) -> None:
        rng = random.Random(client)
        for stream in itertools.cycle((True, False)):
            if self._stopped.is_set():
                return
            prompt, expected = rng.choice(self._cases)
            # A new salt misses the prefix cache, so that all of the prompt's KV pages are transferred.
            salt = rng.choice((None, uuid.uuid4().hex))
            url = self._urls_in_use[client] = self.router_url
            try:
                tokens = generate(url, prompt, stream, salt)
            except (OSError, ValueError, http.client.HTTPException) as error:
                detail = error.read().decode() if isinstance(error, urllib.error.HTTPError) else ""
                print(f"  A request failed: {error} {detail}", flush=True)
                self.outcomes.append("failed")
                self._stopped.wait(0.1)
            else:
                if tokens != expected:
                    print(f"  An answer is {tokens}, and was {expected} before the upgrade.", flush=True)
                self.outcomes.append("right" if tokens == expected else "wrong")


def metric(server: Server, name: str) -> float:
    """Returns the sum of a metric's samples."""
    lines = call(f"{server.url}/metrics").decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith((f"{name} ", f"{name}{{")))


def drain(server: Server) -> None:
    server.process.terminate()
    if status := server.process.wait(TIMEOUT_S):
        raise RuntimeError(f"the server at {server.url} exited with status {status} after SIGTERM")


@dataclass(frozen=True)
class Worker:
    role: str
    server: Server


class Cluster:
    """A router and its workers, each of which can be replaced by another release's."""

    def __init__(self, stack: ExitStack, command: tuple[str, ...], model: Path) -> None:
        self._stack, self._model = stack, model
        with ThreadPoolExecutor(len(ROLES)) as threads:
            self.workers = list(threads.map(lambda role: self._start_worker(command, role), ROLES))
        self.router = self._start_router(command)

    def replace_worker(self, index: int, command: tuple[str, ...]) -> None:
        old = self.workers[index]
        new = self.workers[index] = self._start_worker(command, old.role)
        call(f"{self.router.url}/workers", {"url": new.server.url, "worker_type": new.role})
        # A router falls back to one role if a pair cannot connect, and the answers would not show that.
        wait_until(
            lambda: metric(new.server, "twostroke_kv_transfer_bytes_total"),
            f"the new {new.role} worker's first KV transfer",
        )
        old_id = self._listed_workers()[old.server.url]["id"]
        drain(old.server)
        call(f"{self.router.url}/workers/{old_id}", method="DELETE")

    def replace_router(self, command: tuple[str, ...], load: Load) -> None:
        old, self.router = self.router, self._start_router(command)
        load.move_to(self.router.url)
        drain(old)

    def failed_transfers(self) -> float:
        return sum(metric(each.server, "twostroke_kv_transfers_failed_total") for each in self.workers)

    def _listed_workers(self) -> dict[str, Any]:
        return {each["url"]: each for each in json.loads(call(f"{self.router.url}/workers"))["workers"]}

    def _start_worker(self, command: tuple[str, ...], role: str) -> Worker:
        ports = ("--disaggregation-bootstrap-port", "0")
        flags = ("--model", str(self._model), *WORKER_FLAGS, *ports)
        return Worker(role, self._stack.enter_context(serving(*command, role, *flags)))

    def _start_router(self, command: tuple[str, ...]) -> Server:
        workers = [word for each in self.workers for word in (f"--{each.role}", each.server.url)]
        return self._stack.enter_context(serving(*command, "router", *SPLIT, *workers))


def upgrade(old: tuple[str, ...], new: tuple[str, ...], model: Path, order: str, clients: int) -> bool:
    """Runs one rolling upgrade, prints a line for each step, and returns whether every answer was right."""
    print(f"Upgrading in the order {order}", flush=True)
    with ExitStack() as stack:
        cluster = Cluster(stack, old, model)
        load = Load(cluster.router.url)

        def report(step: str) -> None:
            load.wait_for_requests(4 * clients)
            counts = Counter(load.outcomes)
            print(
                f"After replacing {step}: {counts['right']} right answers, {counts['wrong']} wrong answers "
                f"and {counts['failed']} failed requests so far; the running workers count "
                f"{cluster.failed_transfers():g} failed KV transfers",
                flush=True,
            )

        with load.running(clients):
            report("nothing")
            if order == "router-first":
                cluster.replace_router(new, load)
                report("the router")
            for index, role in enumerate(ROLES):
                cluster.replace_worker(index, new)
                report(f"a {role} worker")
            if order == "workers-first":
                cluster.replace_router(new, load)
                report("the router")
    counts = Counter(load.outcomes)
    print(f"{order}: {counts.total()} requests, {counts['failed']} failed, {counts['wrong']} wrong")
    return counts["right"] == counts.total()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("release", help="The older release: the folder of a checkout, or a commit or tag")
    parser.add_argument("--order", choices=ORDERS, help="What is replaced first (default: one run of each)")
    parser.add_argument("--clients", type=int, default=4, help="Requests in flight (default: 4)")
    args = parser.parse_args()
    if args.clients < 1:
        parser.error("--clients must be at least 1")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        old, new = command_for(args.release, folder / "old"), command_for(str(REPOSITORY), folder / "new")
        write_model(folder / "model")
        orders = [args.order] if args.order else ORDERS
        passed = [upgrade(old, new, folder / "model", order, args.clients) for order in orders]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
