"""A worker whose logits turn NaN leaves the pool, and its clients get the undisturbed answer."""

import contextlib
import os

from support.answers import COMPLETIONS, ask, assert_close
from support.clusters import CPU, SPLIT, kv_bytes, wait_until_empty
from support.processes import start, wait_until

# The first engine to use its head after a file appears takes the file, and spoils the call that it numbers.
SPOILER = """
import contextlib, os, pathlib, quick_start, sys

if "twostroke.deploy.engine_process" in sys.orig_argv:
    from twostroke.deploy.imports import importing

    with importing():
        from twostroke.engine.models.decoder import Decoder

    order, taken, calls = pathlib.Path(os.environ["SPOIL"]), pathlib.Path(os.environ["SPOIL"] + ".taken"), []

    def head(self, hidden, real=Decoder.head):
        with contextlib.suppress(FileNotFoundError):
            calls.extend(reversed(range(int(order.rename(taken).read_text()))))
        logits = real(self, hidden)
        if calls and calls.pop(0) == 0:
            logits[-1, 7] = float("nan")
        return logits

    Decoder.head = head
"""
BODY = {
    "prompt": "Count: 1 2 3, and then go on",
    "max_tokens": 40,
    "ignore_eos": True,
    "seed": 3,
    "n": 2,
    "logprobs": 1,
    "frequency_penalty": 0.5,
}
EXTREMES = {"repetition_penalty": 5e-324, "presence_penalty": -2, "logit_bias": {"7": 100, "8": -100}}


def assert_ended_for_nan(worker):
    assert worker.wait_exit() == 1
    assert worker.log.count("NaN") == 1 and "Traceback" not in worker.log
    assert "error: the engine stopped: the model's logits turned NaN" in worker.log


def test_first_a_decode_worker_and_then_the_prefill_worker(tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SPOILER)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")]))
    flags = ("--model", tiny_model("mistral"), *CPU, "--max-total-tokens", 1024)
    with contextlib.ExitStack() as stack:
        prefill, *decodes = (
            stack.enter_context(start(role, *flags, env={"PYTHONPATH": path, "SPOIL": str(tmp_path / role)}))
            for role in ("prefill", "decode", "decode")
        )
        urls = ("--prefill", prefill.url, "--decode", decodes[0].url, "--decode", decodes[1].url)
        router = stack.enter_context(start("router", *urls, "--policy", "round_robin", *SPLIT)).wait_ready()

        def all_have_served_extremes():
            ask(router, COMPLETIONS, BODY | EXTREMES)
            return all(worker.metric("twostroke_generation_tokens_total") for worker in decodes)

        wait_until(all_have_served_extremes)
        expected = ask(router, COMPLETIONS, BODY)
        wait_until_empty(prefill, *decodes)
        assert router.metric("twostroke_retries_total") == 0 and all(map(kv_bytes, decodes))

        (tmp_path / "decode").write_text("15")
        assert_close(ask(router, COMPLETIONS, BODY, stream=True), expected)
        (broken,) = wait_until(lambda: [worker for worker in decodes if worker.process.poll() is not None])
        assert_ended_for_nan(broken)
        assert (router.metric("twostroke_retries_total"), router.readiness) == (1, "ready")

        (tmp_path / "prefill").write_text("1")
        assert_close(ask(router, COMPLETIONS, BODY, stream=True), expected)
        assert_ended_for_nan(prefill)
        wait_until(lambda: router.readiness == "degraded")
        decodes.remove(broken)
        wait_until_empty(*decodes)
