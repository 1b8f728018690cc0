"""Tries a tiny random model of every causal LM in transformers, and writes the manual's table of the results.

Each model runs in float32 on the CPU, batched, chunked and from the prefix cache. It is `served` if it gives
transformers' tokens, `refused` if start-up stops with a reason, and `not buildable` if transformers itself
cannot run the tiny configuration. Any other outcome is `wrong`, and makes the script fail.
"""

import argparse
import logging
import re
import sys
import tempfile
import threading
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from twostroke.common.config.engine import EngineSettings
from twostroke.common.distributed.ranks import Ranks
from twostroke.common.errors import SetupError
from twostroke.common.protocol.engine import Sampling
from twostroke.engine.loader.load import LoadedRank, load_rank, start_engine
from twostroke.engine.request import Request

from .tiny_models import logits_of, write_tiny, wrong_answers

_SMALL_ENGINE: dict[str, Any] = {
    "device": "cpu",
    "cpu_threads": 1,
    "max_total_tokens": 2048,
    "chunked_prefill_size": 32,
}
_PAGE = """# Architectures

```sh
python -m benchmarks.architectures --write docs/reference/architectures.md
```

That command generates this page. It builds a tiny random model of each of the {total} causal LMs in transformers {version},
and compares Twostroke's float32 tokens with transformers'. Names are values of `model_type` in `config.json`. A checkpoint whose settings differ from transformers' defaults
may be refused although its type is served here, or the reverse. [Models](models.md) describes both implementations.
"""  # noqa: E501


class Outcome(NamedTuple):
    status: str
    detail: str  # the implementation of a served model, or else the reason


def _wrong_answers(loaded: LoadedRank, model: Any) -> list[list[int]]:
    step_ended = threading.Event()
    engine = start_engine(loaded, Ranks(), step_ended.set)

    def generate(prompts: list[list[int]], count: int) -> list[list[int]]:
        requests = [Request("", list(prompt), Sampling(count)) for prompt in prompts]
        for request in requests:
            engine.scheduler.add(request)
        while not engine.scheduler.idle:
            if not engine.advance():
                step_ended.wait(0.01)
                step_ended.clear()
        return [request.tokens[request.prompt_length :] for request in requests]

    return wrong_answers(generate, model)


def try_architecture(model_type: str, model_impl: Any) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = write_tiny(folder, model_type)
            if not logits_of(model, list(range(20))).isfinite().all():
                raise ValueError("its logits are not finite")
        except Exception as error:
            return Outcome("not buildable", repr(error))
        try:
            settings = EngineSettings(model_path=folder, model_impl=model_impl, **_SMALL_ENGINE)
            loaded = load_rank(settings, Ranks(), Path(folder), lambda _: None)
            if wrong := _wrong_answers(loaded, model):
                return Outcome("wrong", f"{len(wrong)} answers differ")
        except SetupError as error:
            return Outcome("refused", str(error))
        except Exception as error:
            return Outcome("wrong", repr(error))
        return Outcome("served", "transformers" if loaded.source.config.arch.transformers else "native")


def render(outcomes: dict[str, Outcome]) -> str:
    """Returns the manual's page, in which models with the same outcome share a row."""
    rows: dict[str, list[str]] = defaultdict(list)
    for model_type, (status, detail) in sorted(outcomes.items(), key=lambda pair: pair[1].status != "served"):
        reason = re.sub(r"^the transformers back end cannot run \S+ ", "", detail).partition(";")[0]
        reason = re.sub(r"^\S+\.\d+\.\S+|^\S+\.\S+(?= )", "a layer", reason).partition(", with ")[0]
        label = {
            "served": "Served natively" if detail == "native" else "Served by the transformers back end",
            "refused": f"Refused: {reason}",
        }
        rows[label.get(status, "Not tried: the script cannot build a tiny model")].append(f"`{model_type}`")
    lines = [f"| {label} | {len(names)} | {', '.join(names)} |\n" for label, names in rows.items()]
    lines.sort(key=lambda line: "SRN".index(line[2]))
    head = _PAGE.format(total=len(outcomes), version=transformers.__version__)
    return f"{head}\n| Result | Count | Model types |\n|---|---|---|\n{''.join(lines)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="default: all")
    parser.add_argument("--model-impl", choices=("auto", "native", "transformers"), default="auto")
    parser.add_argument("--write", type=Path, help="the Markdown page to write")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    torch.set_num_threads(1)
    outcomes = {}
    for model_type in arguments.model_types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        outcome = outcomes[model_type] = try_architecture(model_type, arguments.model_impl)
        print(f"{model_type}: {outcome.status}: {outcome.detail[:300]}", flush=True)
    counts = Counter(outcome.status for outcome in outcomes.values())
    print(dict(counts))
    if counts["wrong"]:
        sys.exit(1)
    if arguments.write:
        arguments.write.write_text(render(outcomes))


if __name__ == "__main__":
    main()
