"""`make serve`, the README's first command, serves the default model."""

import sys
from pathlib import Path

from support.servers.processes import start

ROOT = Path(__file__).parents[2]
# `start` appends its arguments, which become ARGS. This test's own environment takes the place of .venv.
MAKE_SERVE = (
    f'shift; exec make --old-file=.venv/installed serve BIN="{Path(sys.executable).parent}" ARGS="$*"'
)


def test_make_serve_answers_with_the_default_model():
    with start("up", command=("sh", "-c", MAKE_SERVE, "sh"), cwd=ROOT) as up:
        question = {"role": "user", "content": "What is the capital of France?"}
        status, answer = up.post("/v1/chat/completions", {"messages": [question], "temperature": 0})
    assert status == 200
    assert answer["model"] == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert "Paris" in answer["choices"][0]["message"]["content"]
