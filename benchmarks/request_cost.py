"""Checks that no request harms the others: its memory, its CPU time, and how long it pauses another stream.

Each case of `request_cost_cases.py` is sent at a tenth of its size and then at full size, to a cluster with a
tiny model on the CPU. The exit status is 1 if any case misses a target. docs/benchmarks.md has the method.
The cases of `request_cost_image_cases.py` follow, with a model that takes images.
"""

import argparse
import contextlib
import fnmatch
import http.client
import itertools
import json
import socket
import string
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from .request_cost_cases import CASES, CONTEXT_LENGTH, VOCAB_SIZE, Case, Traffic, post
from .request_cost_image_cases import IMAGE_CASES, IMAGE_TOKENS, image_model_files
from .servers import SPLIT, TWOSTROKE, serving

MB = 10**6
BASE_MEMORY_BYTES = 200 * MB
MEMORY_PER_TRAFFIC_BYTE = 3
MEMORY_PER_PIXEL = 12  # an image is held up to three times, at four bytes a pixel
MAX_PAUSE_S = 0.25
LINEARITY_SLACK = 2  # ten times the size may take twenty times the CPU time
MIN_CPU_S = 0.1  # the kernel counts CPU time in ticks of 10 ms, so a smaller figure is mostly noise
_SAMPLE_INTERVAL_S = 0.01

_CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for document in documents or [] %}{{ document | tojson }}\n{% endfor %}{{ reasoning_effort }}"
    "{% for message in messages %}<|start|>{{ message.role }}{{ message.name }}{{ message.tool_call_id }}\n"
    "{% if is_quadratic %}{% for other in messages if other.role == 'tool' %}!{% endfor %}{% endif %}"
    "{{ message.reasoning_content }}{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def write_model(folder: Path, takes_images: bool) -> None:
    """Writes a one-layer model for `--load-format dummy`, with a byte-level BPE tokenizer.

    As in real vocabularies, the longest token is a run of 256 spaces.
    """
    special_tokens = ["<|start|>", "<|end|>", *(IMAGE_TOKENS if takes_images else ())]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *special_tokens]
    letters = string.ascii_lowercase
    merges = [("Ġ" * 2**power,) * 2 for power in range(8)]
    merges += itertools.product("Ġ" + letters, letters)
    merges += ((first + second, third) for first, second, third in itertools.product(letters, repeat=3))
    merges = merges[: VOCAB_SIZE - len(pieces)]
    vocab = {piece: token for token, piece in enumerate(pieces + ["".join(pair) for pair in merges])}
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|end|>",
        "chat_template": _CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "num_hidden_layers": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "vocab_size": VOCAB_SIZE,
        "tie_word_embeddings": True,
        "max_position_embeddings": CONTEXT_LENGTH,
        "eos_token_id": vocab["<|end|>"],
        "dtype": "float32",
        "transformers_version": "5.17.0",
    }
    files = image_model_files(config, vocab) if takes_images else {"config.json": json.dumps(config)}
    for name, text in files.items():
        (folder / name).write_text(text)


class Cluster(contextlib.ExitStack):
    """A router, a prefill worker and a decode worker, with the resident size of each idle process."""

    def __init__(self, model: Path, is_mini_lb: bool) -> None:
        super().__init__()
        flags = ["--model", str(model), "--load-format", "dummy", "--device", "cpu", "--cpu-threads", "1"]
        flags += ["--max-total-tokens", str(8 * CONTEXT_LENGTH), "--chunked-prefill-size", "256"]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            bootstrap_port = str(probe.getsockname()[1])
        commands = [
            (*TWOSTROKE, "prefill", *flags, "--disaggregation-bootstrap-port", bootstrap_port),
            (*TWOSTROKE, "decode", *flags),
        ]
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            with ThreadPoolExecutor() as threads:
                prefill, decode = threads.map(lambda each: self.enter_context(serving(*each)), commands)
            workers = ("--prefill", prefill.url, bootstrap_port, "--decode", decode.url)
            mode = ("--mini-lb",) if is_mini_lb else SPLIT
            router = self.enter_context(serving(*TWOSTROKE, "router", *workers, *mode))
            self.url = router.url
            self._servers = {"router": router.process, "prefill": prefill.process, "decode": decode.process}
            # The first grammar loads llguidance's tokenizer and starts the process that checks grammars.
            post(self.url, "/v1/completions", b'{"prompt": "a", "regex": "a+", "logprobs": 1}')
            post(self.url, "/v1/chat/completions", b'{"messages": [{"role": "user", "content": ""}], '
                 b'"max_tokens": 1}')  # fmt: skip
            self.idle_bytes = self.resident_bytes(self.processes())
            self.is_fresh = True
            on_failure.pop_all()

    def processes(self) -> dict[psutil.Process, str]:
        """Names every process, such as `decode` for a worker's API and `decode engine` for its engine."""
        names = {}
        for role, server in self._servers.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                names[server] = role
                for child in server.children(recursive=True):
                    is_engine = "twostroke.deploy.worker.main" in child.cmdline()
                    names[child] = f"{role} {'engine' if is_engine else 'helper'}"
        return names

    def resident_bytes(self, processes: dict[psutil.Process, str]) -> dict[psutil.Process, int]:
        sizes = {}
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes[process] = process.memory_info().rss
        return sizes

    def cpu_s(self) -> float:
        """The CPU time of all processes, including the children that have ended."""
        total = 0.0
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
        return total

    def kill(self) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@dataclass
class Measurement:
    decoded_pixels: int = 0
    traffic: Traffic | None = None
    cpu_s: float = 0.0
    pause_s: float = 0.0
    growth_bytes: int = 0  # of the process that grew most
    grown_process: str = ""
    problem: str = ""  # why the cluster cannot be used any more

    @property
    def traffic_bytes(self) -> int:
        return self.traffic.sent_bytes + self.traffic.received_bytes if self.traffic else 0

    @property
    def allowed_bytes(self) -> int:
        return (
            BASE_MEMORY_BYTES
            + MEMORY_PER_TRAFFIC_BYTE * self.traffic_bytes
            + MEMORY_PER_PIXEL * self.decoded_pixels
        )


def watch_memory(cluster: Cluster, result: Measurement, cap_bytes: int, done: threading.Event) -> None:
    """Records the largest growth of any process, and kills the cluster if that passes the cap."""
    processes: dict[psutil.Process, str] = {}
    for sample in itertools.count():
        if sample % 20 == 0:
            processes = cluster.processes()
        for process, size in cluster.resident_bytes(processes).items():
            if (growth := size - cluster.idle_bytes.get(process, 0)) > result.growth_bytes:
                result.growth_bytes, result.grown_process = growth, processes[process]
        if result.growth_bytes > cap_bytes:
            result.problem = f"the {result.grown_process} passed the memory cap"
            cluster.kill()
            return
        if done.wait(_SAMPLE_INTERVAL_S):
            return


def watch_stream(url: str, result: Measurement, begun: threading.Event, done: threading.Event) -> None:
    """Reads an ordinary stream, and records its longest ITL."""
    body = json.dumps({"prompt": "a", "max_tokens": CONTEXT_LENGTH - 1, "ignore_eos": True, "stream": True})
    try:
        while not done.is_set():
            with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)) as client:
                client.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
                response, last_at = client.getresponse(), time.monotonic()
                begun.set()
                while not done.is_set() and (data := response.read1(2**16)):
                    if b'{"error"' in data:
                        raise ConnectionError(data.decode(errors="replace")[-300:])
                    before, last_at = last_at, time.monotonic()
                    result.pause_s = max(result.pause_s, last_at - before)
    except (OSError, http.client.HTTPException) as error:
        result.problem = result.problem or f"the other stream failed: {error!r}"
        begun.set()


def measure(cluster: Cluster, case: Case, scale: float, cap_bytes: int) -> Measurement:
    send, result = case.prepare(scale), Measurement(case.decoded_pixels)
    begun, done = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as threads:
        watchers = [
            threads.submit(watch_stream, cluster.url, result, begun, done),
            threads.submit(watch_memory, cluster, result, cap_bytes, done),
        ]
        try:
            begun.wait()
            cpu_before_s = cluster.cpu_s()
            result.traffic = send(cluster.url)
            result.cpu_s = cluster.cpu_s() - cpu_before_s
            time.sleep(0.05)  # freeing the request's memory may pause the stream too
        except (OSError, http.client.HTTPException) as error:
            result.problem = result.problem or f"the request failed: {error!r}"
        finally:
            done.set()
        for watcher in watchers:
            watcher.result()
    return result


def cpu_ratios(case: Case, tenth: Measurement, full: Measurement) -> tuple[float, float]:
    """Returns how many times more CPU time the full request took, and how many times more it may take."""
    size_ratio = max(100 if case.is_attention_bound else 10, full.traffic_bytes / max(tenth.traffic_bytes, 1))
    return full.cpu_s / max(tenth.cpu_s, MIN_CPU_S), LINEARITY_SLACK * size_ratio


def misses(case: Case, tenth: Measurement, full: Measurement) -> Iterator[str]:
    for result in (tenth, full):
        if result.problem:
            yield result.problem
        elif result.traffic and not result.traffic.statuses <= case.statuses:
            yield f"status {sorted(result.traffic.statuses)}: {result.traffic.reply_end[-200:]!r}"
        if result.growth_bytes > result.allowed_bytes:
            yield "memory"
        if result.pause_s > MAX_PAUSE_S:
            yield "pause"
    ratio, allowed_ratio = cpu_ratios(case, tenth, full)
    if ratio > allowed_ratio:
        yield "not linear"


def table_row(case: Case, tenth: Measurement, full: Measurement, missed: list[str]) -> str:
    ratio, allowed_ratio = cpu_ratios(case, tenth, full)
    traffic = full.traffic or Traffic(frozenset(), 0, 0)
    cells = (
        f"{case.name:28}",
        " ".join(map(str, sorted(traffic.statuses))),
        f"{traffic.sent_bytes / MB:6.1f} + {traffic.received_bytes / MB:5.1f}",
        f"{full.growth_bytes / MB:4.0f} of {full.allowed_bytes / MB:4.0f} ({full.grown_process})".ljust(30),
        f"{full.cpu_s:5.1f}",
        f"{ratio:4.1f} of {allowed_ratio:3.0f}",
        f"{max(tenth.pause_s, full.pause_s):.2f}",
        "; ".join(missed) or "ok",
    )
    return f"| {' | '.join(cells)} |"


def run(cases: list[Case], model: Path, is_mini_lb: bool, cap_bytes: int) -> int:
    """Prints a row for each case, and returns how many cases missed a target."""
    failures, waiting = 0, cases[::-1]
    while waiting:
        with Cluster(model, is_mini_lb) as cluster:
            while waiting:
                case = waiting[-1]
                tenth = measure(cluster, case, 0.1, cap_bytes)
                full = tenth if tenth.problem else measure(cluster, case, 1.0, cap_bytes)
                missed = list(dict.fromkeys(misses(case, tenth, full)))
                # Growth counts from the idle cluster, so it may be what the allocator kept of earlier cases.
                if "memory" in missed and not (cluster.is_fresh or full.problem):
                    break
                print(table_row(waiting.pop(), tenth, full, missed), flush=True)
                failures += bool(missed)
                cluster.is_fresh = False
                if full.problem or "memory" in missed:
                    break
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["*"], help="names of cases, which may have wildcards")
    parser.add_argument("--list", action="store_true", help="print the names of the cases, and exit")
    parser.add_argument("--mini-lb", action="store_true", help="use the plain proxy as the router")
    parser.add_argument(
        "--memory-cap-mb", type=int, default=2500, help="kill the cluster if a process grows by more"
    )
    args = parser.parse_args()
    known = [*CASES, *IMAGE_CASES]
    for pattern in args.cases:
        if not fnmatch.filter((case.name for case in known), pattern):
            parser.error(f"no case is named {pattern!r}; --list prints the names")
    cases = [case for case in known if any(fnmatch.fnmatch(case.name, each) for each in args.cases)]
    if args.list:
        print("\n".join(case.name for case in cases))
        return
    print(
        "| Case | Status | MB sent + received | Largest growth, MB | CPU s | CPU ratio | Pause, s | Result |"
    )
    print("|---" * 8 + "|", flush=True)
    failures = 0
    for takes_images, group in itertools.groupby(cases, IMAGE_CASES.__contains__):
        with tempfile.TemporaryDirectory() as folder:
            write_model(Path(folder), takes_images)
            failures += run(list(group), Path(folder), args.mini_lb, args.memory_cap_mb * MB)
    print(f"\n{len(cases) - failures} of {len(cases)} cases met every target.")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
