"""Measures the TTFT of a request with an image, at Qwen3-VL-8B's shape with random weights, on one GPU.

The request has a 1,024 by 1,024 image in a data URL and 128 tokens of text. Its TTFT over HTTP should be
within 1.15 times that of a text prompt of the same length plus the time of the vision tower alone. Text
requests are also timed on a server without the tower, to which they should lose under 2%. It takes a minute.

To compare with vLLM, write the model with `--write-model FOLDER`, serve that folder with
`vllm serve FOLDER --load-format dummy --max-model-len 32768`, and pass the server's `--url`.
"""

import argparse
import base64
import http.client
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from .servers import TWOSTROKE, serving
from .shapes import ANY_SHAPE, write_dummy_model

TARGET_RATIO, MAX_TEXT_LOSS = 1.15, 0.02
TEXT_TOKENS, DECODE_TOKENS = 128, 32
_WARM_UP_RUNS = 3
_PIXELS_PER_TOKEN = 32
_TOWERS = {
    "8B": {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "deepstack_visual_indexes": [8, 16, 24],
    },
    "tiny": {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "deepstack_visual_indexes": []},
}
_PROCESSOR = {
    "processor_class": "Qwen3VLProcessor",
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
}
_CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }} {% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }} {% else %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}{% endfor %}"
)
_SPECIAL_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_FIRST_WORD, _NUM_WORDS = 10, 500

Content = list[dict[str, Any]]


def write_model(folder: Path, shape: str, **text_fields: Any) -> Path:
    """Writes Qwen3-VL's files without weights. The special tokens take the place of the first words."""
    text = ANY_SHAPE[shape].config | {"model_type": "qwen3_vl_text", "max_position_embeddings": 262_144}
    rope = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    text |= {"rope_theta": 5_000_000, "rope_scaling": rope, "dtype": "bfloat16"} | text_fields
    del text["architectures"]
    ids = {field: token for token, field in enumerate(_SPECIAL_TOKENS, 1)}
    config = ids | {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "model_type": "qwen3_vl",
        "dtype": "bfloat16",
        "tie_word_embeddings": text.pop("tie_word_embeddings"),
        "text_config": text,
        "vision_config": _TOWERS[shape] | {"num_heads": 16, "out_hidden_size": text["hidden_size"]},
    }
    path = write_dummy_model(folder, config) / "tokenizer.json"
    words = path.read_text()
    for field, token in _SPECIAL_TOKENS.items():
        words = words.replace(f'"w{ids[field]}"', f'"{token}"')
    tokenizer = Tokenizer.from_str(words)
    tokenizer.add_special_tokens(list(_SPECIAL_TOKENS.values()))
    tokenizer.save(str(path))
    files = {
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "chat_template": _CHAT_TEMPLATE,
        },
        "preprocessor_config.json": _PROCESSOR | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video_preprocessor_config.json": _PROCESSOR | {"video_processor_type": "Qwen3VLVideoProcessor"},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def photo(side: int, seed: int, image_format: str = "JPEG") -> bytes:
    """Returns a file with detail at every scale. As a JPEG it has about 1.5 bits a pixel, like a photo."""
    rng, pixels = np.random.default_rng(seed), np.full((side, side, 3), 128.0, np.float32)
    for cells, contrast in ((4, 0.5), (32, 0.2), (side // 4, 0.1)):
        noise = Image.fromarray(rng.integers(0, 256, (cells, cells, 3), np.uint8))
        pixels += contrast * (
            np.asarray(noise.resize((side, side), Image.Resampling.BILINEAR), np.float32) - 128
        )
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, image_format, quality=90, compress_level=1)
    return file.getvalue()


class Client:
    """Sends chat requests one at a time, on one connection. No two prompts share a page or an image."""

    def __init__(self, url: str) -> None:
        self._connection, self._rng = http.client.HTTPConnection(urlsplit(url).netloc), Random()
        self._connection.request("GET", "/v1/models")
        self._model = json.load(self._connection.getresponse())["data"][0]["id"]

    def time_ms(self, num_words: int, file: bytes | None = None, max_tokens: int = 1) -> float:
        """Returns the time to the whole answer, which for one token is the TTFT."""
        words = (f"w{_FIRST_WORD + self._rng.randrange(_NUM_WORDS)}" for _ in range(num_words))
        content: Content = [{"type": "text", "text": " ".join(words)}]
        if file:
            kind = "png" if file.startswith(b"\x89PNG") else "jpeg"
            url = f"data:image/{kind};base64,{base64.b64encode(file).decode()}"
            content.insert(0, {"type": "image_url", "image_url": {"url": url}})
        fields = {"model": self._model, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        body = json.dumps(fields | {"messages": [{"role": "user", "content": content}]}).encode()
        began_s = time.perf_counter()
        self._connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
        answer = self._connection.getresponse().read()
        duration_ms = 1000 * (time.perf_counter() - began_s)
        usage = json.loads(answer).get("usage")
        assert usage and not (usage.get("prompt_tokens_details") or {}).get("cached_tokens"), answer
        self.prompt_tokens: int = usage["prompt_tokens"]
        return duration_ms


def medians(runs: int, cases: Sequence[Callable[[int], float]]) -> list[float]:
    """Runs the cases in turns, so that a drift of the GPU's clock affects them alike."""
    times = [[case(run) for case in cases] for run in range(_WARM_UP_RUNS + runs)]
    return [statistics.median(column) for column in zip(*times[_WARM_UP_RUNS:], strict=True)]


def load_tower(folder: Path, side: int) -> Callable[[int], float]:
    """Returns a function that times the tower on an image whose preprocessed pixels are on the device."""
    import torch

    from twostroke.common.config.engine import EngineSettings
    from twostroke.common.distributed.ranks import Ranks
    from twostroke.common.protocol.images import PromptImage
    from twostroke.engine.loader.load import choose_device
    from twostroke.engine.loader.rank_config import build_rank_config
    from twostroke.engine.vision.qwen import QwenTower

    settings = EngineSettings(model_path=str(folder), load_format="dummy")
    rank = build_rank_config(settings, Ranks(), device := choose_device(settings, 0), folder)
    assert rank.files.vision
    tower = QwenTower(rank.files.vision, replace(rank.ctx, checkpoint=rank.open_weights()))
    count = side // _PIXELS_PER_TOKEN
    image = PromptImage(0, count**2, bytes(32), (count, count))
    inputs = tower.preprocess(Image.open(io.BytesIO(photo(side, 0))), image, image.length)
    inputs.arguments["pixels"] = inputs.arguments["pixels"].to(device)

    @torch.inference_mode()
    def time_ms(_run: int) -> float:
        began_s = time.perf_counter()
        tower.encode(inputs)[0, 0, 0].item()
        return 1000 * (time.perf_counter() - began_s)

    time_ms(0)
    return time_ms


def image_cases(client: Client, files: dict[str, list[bytes]]) -> list[Callable[[int], float]]:
    """Returns the cases for a JPEG, for a PNG, and for a text prompt of their length."""
    client.time_ms(TEXT_TOKENS, files["JPEG"][-1])
    length = client.prompt_tokens
    return [
        lambda run: client.time_ms(TEXT_TOKENS, files["JPEG"][run]),
        lambda run: client.time_ms(TEXT_TOKENS, files["PNG"][run]),
        lambda _: client.time_ms(length),
    ]


def make_files(side: int, runs: int) -> dict[str, list[bytes]]:
    seeds = iter(Random().sample(range(2**32), 2 * (count := _WARM_UP_RUNS + runs + 1)))
    return {kind: [photo(side, next(seeds), kind) for _ in range(count)] for kind in ("JPEG", "PNG")}


def print_image_times(files: dict[str, list[bytes]], times: Sequence[float], tower_ms: float | None) -> None:
    *image_ms, text_ms = times
    print(
        f"\nText of the same length: {text_ms:.1f} ms"
        + (f"; the tower: {tower_ms:.1f} ms" if tower_ms else "")
    )
    print("\n| Image | TTFT | Over the tower and the text | Target |\n|---|---|---|---|")
    for (kind, of_kind), ttft_ms in zip(files.items(), image_ms, strict=True):
        ratio = f"{ttft_ms / (tower_ms + text_ms):.3f}" if tower_ms else "-"
        print(f"| {kind}, {len(of_kind[0]) / 1000:.0f} kB | {ttft_ms:.1f} ms | {ratio} | {TARGET_RATIO} |")


def compare_text(with_tower: Client, without: Client, runs: int) -> None:
    print("\n| Text request | With the tower | Without | Loss | Target |\n|---|---|---|---|---|")
    for words, tokens in ((TEXT_TOKENS, 1), (1152, 1), (TEXT_TOKENS, DECODE_TOKENS)):
        first, second = medians(
            runs if tokens == 1 else runs // 3 + 1,
            [partial(_time_text, client, words, tokens) for client in (with_tower, without)],
        )
        print(
            f"| {words} tokens in, {tokens} out | {first:.2f} ms | {second:.2f} ms | "
            f"{first / second - 1:+.1%} | {MAX_TEXT_LOSS:.0%} |"
        )


def _time_text(client: Client, words: int, tokens: int, _run: int) -> float:
    return client.time_ms(words, max_tokens=tokens)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shape", choices=_TOWERS, default="8B", help="`tiny` is for trying it on the CPU")
    parser.add_argument("--side", type=int, default=1024, help="the image's width and height in pixels")
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--url", help="time only the requests with images, on this running server")
    parser.add_argument("--write-model", type=Path, metavar="FOLDER", help="only write the model's folder")
    options = parser.parse_args()
    if options.write_model:
        write_model(options.write_model, options.shape)
        return
    if options.url:
        files = make_files(options.side, options.runs)
        print_image_times(files, medians(options.runs, image_cases(Client(options.url), files)), None)
        return
    with tempfile.TemporaryDirectory() as parent, ExitStack() as servers, ThreadPoolExecutor(3) as threads:
        folder = write_model(Path(parent), options.shape)
        command: tuple[str, ...] = *TWOSTROKE, "serve", "--model", str(folder), "--load-format", "dummy"
        command += "--max-total-tokens", "32768", "--max-running-requests", "8"
        starts = [
            threads.submit(servers.enter_context, serving(*command, *flags))
            for flags in ((), ("--language-model-only",))
        ]
        pending_files = threads.submit(make_files, options.side, options.runs)
        time_tower, files = load_tower(folder, options.side), pending_files.result()
        url, url_without_tower = (start.result().url for start in starts)
        client = Client(url)
        *times, tower_ms = medians(options.runs, [*image_cases(client, files), time_tower])
        print_image_times(files, times, tower_ms)
        compare_text(client, Client(url_without_tower), options.runs)


if __name__ == "__main__":
    main()
