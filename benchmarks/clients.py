"""Checks that third-party clients work against `twostroke up`: guidellm, aiperf and lm-eval.

The two load generators must get complete answers, and lm-eval's log-likelihoods and greedy texts must match
those from transformers. Each client is installed in its own virtual environment. It runs a small model in
float32, so a CPU is enough.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from twostroke.engine.loader.hub import model_folder

from .servers import TWOSTROKE, serving

REQUIREMENTS = {
    "guidellm": "guidellm==0.8.1",
    "aiperf": "aiperf==0.13.0",
    "lm-eval": "lm-eval[api,hf]==0.4.13",
}
REQUESTS, OUTPUT_TOKENS = 6, 16
TOLERANCE = 1e-3
_TIMEOUT_S = 900


def install(environment: Path, requirement: str) -> None:
    """Creates a client's virtual environment, which reuses our torch through a .pth file and cannot change
    it.
    """
    pins, stamp = [requirement, f"torch=={version('torch')}"], environment / "installed"
    if stamp.exists() and stamp.read_text().split() == pins:
        return
    subprocess.run([sys.executable, "-m", "venv", "--clear", environment], check=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run([environment / "bin" / "pip", "install", "--quiet", *pins], check=True)
    stamp.write_text("\n".join(pins))


@dataclass(frozen=True)
class Clients:
    """Runs each client against the server. A method returns a summary, or exits if the check fails."""

    environments: Path
    work: Path  # the clients' working folder, in which `model` links to the model
    url: str

    def guidellm(self) -> str:
        self._run(
            f"guidellm run --backend kind=openai_http,target={self.url} --profile kind=concurrent,streams=2 "
            f"--constraint kind=max_requests,count={REQUESTS} --tokenizer kind=hf_auto,model=./model "
            f"--data kind=synthetic_text,prompt_tokens=32,output_tokens={OUTPUT_TOKENS} "
            "--output kind=json,path=guidellm.json --disable-progress"
        )
        (benchmark,) = json.loads((self.work / "guidellm.json").read_text())["benchmarks"]
        answers = benchmark["requests"]["successful"]
        return _check_answers("guidellm", [answer["output_tokens"] for answer in answers])

    def aiperf(self) -> str:
        self._run(
            f"aiperf profile --model any --url {self.url} --endpoint-type chat --streaming "
            f"--tokenizer ./model --isl 32 --osl {OUTPUT_TOKENS} --concurrency 2 --request-count {REQUESTS} "
            "--extra-inputs ignore_eos:true --use-server-token-count --no-gpu-telemetry --no-server-metrics "
            "--workers-max 1 --record-processors 1 --ui-type none --artifact-dir aiperf"
        )
        records = _read_lines(self.work / "aiperf" / "profile_export.jsonl")
        counts = [
            each["metrics"]["output_sequence_length"]["value"] for each in records if not each.get("error")
        ]
        return _check_answers("aiperf", counts)

    def lm_eval(self) -> str:
        shutil.copytree(Path(__file__).with_name("lm_eval_task"), self.work / "task")
        shutil.move(self.work / "task" / "questions.jsonl", self.work)
        scores, texts = self._evaluate(
            "local-completions",
            f"model=any,base_url={self.url}/v1/completions,tokenizer=./model,max_retries=1",
        )
        reference_scores, reference_texts = self._evaluate(
            "hf", "pretrained=./model,dtype=float32 --device cpu"
        )
        errors = [abs(one - other) for one, other in zip(scores, reference_scores, strict=True)]
        if not all(error <= TOLERANCE for error in errors) or texts != reference_texts:
            expected = f"{reference_scores} and {reference_texts}"
            sys.exit(f"lm-eval got {scores} and {texts}, but from transformers it got {expected}")
        return (
            f"lm-eval: {len(errors)} log-likelihoods are within {max(errors):.1e} of transformers', "
            f"and {len(texts)} greedy texts are equal"
        )

    def _evaluate(self, backend: str, arguments: str) -> tuple[list[float], list[str]]:
        """Runs lm-eval, and returns the log-likelihood of every choice and every generated text."""
        self._run(
            f"lm-eval run --model {backend} --model_args {arguments} --batch_size 4 --include_path task "
            f"--tasks choose,complete --log_samples --output_path {backend}"
        )
        choices, completions = (
            _read_lines(next((self.work / backend).rglob(f"samples_{task}_*.jsonl")))
            for task in ("choose", "complete")
        )
        scores = [float(score) for sample in choices for score, _ in sample["filtered_resps"]]
        return scores, [text for sample in completions for text in sample["filtered_resps"]]

    def _run(self, line: str) -> None:
        name, *arguments = shlex.split(line)
        quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_OFFLINE": "1", "DO_NOT_TRACK": "1"}
        env = os.environ | quiet | {"HF_HOME": str(self.work / "cache")}
        env.pop("HF_HUB_OFFLINE", None)  # with it, aiperf takes a folder for a model's name
        command = [str(self.environments / name / "bin" / name), *arguments]
        result = subprocess.run(
            command, cwd=self.work, env=env, capture_output=True, text=True, timeout=_TIMEOUT_S
        )
        if result.returncode:
            sys.exit(f"{line} failed:\n{result.stdout}{result.stderr}")


def _read_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def _check_answers(client: str, token_counts: list[int]) -> str:
    """Checks that every answer is complete, because a load generator exits with 0 even if requests failed."""
    if token_counts != [OUTPUT_TOKENS] * REQUESTS:
        sys.exit(f"{client} got answers of {token_counts} tokens, not {REQUESTS} of {OUTPUT_TOKENS}")
    return f"{client}: {REQUESTS} streamed answers of {OUTPUT_TOKENS} tokens"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--environments",
        type=Path,
        default=Path(".venv/clients"),
        help="the folder for the clients' environments",
    )
    arguments = parser.parse_args()
    environments = arguments.environments.resolve()
    for name, requirement in REQUIREMENTS.items():
        install(environments / name, requirement)
    model = model_folder(arguments.model, with_weights=True).resolve()
    flags = "--model", str(model), "--dtype", "float32", "--max-total-tokens", "4096"
    with tempfile.TemporaryDirectory() as work, serving(*TWOSTROKE, "up", *flags) as cluster:
        Path(work, "model").symlink_to(model)
        clients = Clients(environments, Path(work), cluster.url)
        for check in (clients.guidellm, clients.aiperf, clients.lm_eval):
            print(check(), flush=True)


if __name__ == "__main__":
    main()
