"""A request whose logits turn NaN fails alone. A worker that gives NaN for every request exits."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from support.models.nan_models import POISON, write_poisoned
from support.models.tiny_models import is_greedy_answer, random_prompts
from support.servers.clusters import SPLIT, generate, greedy, kv_bytes, wait_until_empty
from support.servers.processes import open_request, start, stream_events, wait_until
from support.servers.replies import COMPLETIONS, ask, assert_close, assert_error

pytestmark = pytest.mark.slow

# Every step gives NaN logits while the file $NAN_TRIGGER exists. The file $NAN_TRIGGER.once affects one step.
INJECT_NAN = """
import contextlib, os, import_shortcuts, sys

if "twostroke.deploy.worker.main" in sys.orig_argv:
    from twostroke.deploy.process.imports import importing

    with importing():
        from twostroke.engine.models.decoder import Decoder

    def head(self, hidden, real=Decoder.compute_logits):
        logits, injects = real(self, hidden), os.path.exists(os.environ["NAN_TRIGGER"])
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.environ["NAN_TRIGGER"] + ".once")
            injects = True
        if injects:
            logits[:, 7] = float("nan")
        return logits

    Decoder.compute_logits = head
"""
BODY = {
    "prompt": "Count: 1 2 3, and then go on",
    "max_tokens": 40,
    "ignore_eos": True,
    "seed": 3,
    "n": 2,
    "logprobs": 1,
    "frequency_penalty": 0.5,
    "logit_bias": {POISON: -100},
}
EXTREMES = {"repetition_penalty": 5e-324, "presence_penalty": -2, "logit_bias": {"7": 100, "8": -100}}
CAUSE = "NaN or infinite"


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def cluster(request, tiny_model, tmp_path_factory):
    """Starts one prefill worker (TP 2 on the CPU) and two decode workers. The last test ends two of them."""
    folder, model = tmp_path_factory.mktemp("nan"), tiny_model("mistral")
    (folder / "sitecustomize.py").write_text(INJECT_NAN)
    path = os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))
    flags = ("--model", write_poisoned(model, folder / "model"), "--device", request.param)
    flags += ("--cpu-threads", 1)
    flags += ("--max-total-tokens", 1024, "--chunked-prefill-size", 64, "--max-running-requests", 8)
    ranks = ("--tp-size", 2 if request.param == "cpu" else 1)
    triggers = [folder / name for name in ("prefill", "first decode", "second decode")]
    with contextlib.ExitStack() as stack:
        prefill, *decodes = (
            stack.enter_context(start(*command, *flags, env={"PYTHONPATH": path, "NAN_TRIGGER": str(file)}))
            for command, file in zip([("prefill", *ranks), ("decode",), ("decode",)], triggers, strict=True)
        )
        urls = ("--prefill", prefill.url, "--decode", decodes[0].url, "--decode", decodes[1].url)
        router = stack.enter_context(start("router", *urls, "--policy", "round_robin", *SPLIT)).wait_ready()

        def all_have_served_extremes():
            ask(router, COMPLETIONS, BODY | EXTREMES)
            return all(worker.metric("twostroke_generation_tokens_total") for worker in decodes)

        wait_until(all_have_served_extremes)
        assert router.metric("twostroke_retries_total") == 0 and all(map(kv_bytes, decodes))
        yield SimpleNamespace(model=model, router=router, prefill=prefill, decodes=decodes, triggers=triggers)


def test_nan_prompts_get_a_400_and_others_in_the_batch_get_the_right_answers(cluster):
    router, workers = cluster.router, [cluster.prefill, *cluster.decodes]
    prefix, rest, other = random_prompts(40, 70, 30)
    early, late = [*prefix, POISON, *rest], [*prefix, *rest, POISON]  # in the first chunk, and in the last
    in_decode = {"prompt": other, "max_tokens": 5, "logit_bias": {POISON: 100}}
    nan_requests = [
        ("/generate", greedy(early, 5)),
        (COMPLETIONS, {"prompt": late, "n": 3}),
        (COMPLETIONS, {"prompt": early, "echo": True, "logprobs": 1, "max_tokens": 1}),
        ("/v1/embeddings", {"input": early}),
        (COMPLETIONS, in_decode),
    ]
    clean_prompts = [prefix, other, prefix + other]
    with ThreadPoolExecutor(8) as threads:
        errors = [threads.submit(router.post, *each) for each in nan_requests]
        answers = list(threads.map(lambda prompt: generate(router, prompt, 12), clean_prompts))
    for error in errors:
        assert_error(error.result(), 400, CAUSE)
    with open_request(router.url + COMPLETIONS, in_decode | {"stream": True}) as response:
        *_, last = stream_events(response)
    assert CAUSE in last["error"]["message"]
    for prompt, answer in zip(clean_prompts, answers, strict=True):
        assert is_greedy_answer(cluster.model, prompt, answer) and generate(router, prompt, 12) == answer
    wait_until_empty(*workers)
    assert router.metric("twostroke_retries_total") == 6  # one for each request that failed
    wait_until(lambda: sum(worker.metric("twostroke_nan_requests_total") for worker in workers) == 2 * 6)
    assert {server.readiness for server in (router, *workers)} == {"ready"}


def test_a_transient_nan_fails_neither_the_request_nor_the_worker(cluster):
    expected = ask(cluster.router, COMPLETIONS, BODY)
    wait_until_empty(*cluster.decodes)
    (once := cluster.triggers[1].with_suffix(".once")).touch()
    while once.exists():
        assert_close(ask(cluster.router, COMPLETIONS, BODY, stream=True), expected)
    assert cluster.decodes[0].readiness == "ready"


def test_broken_decode_and_prefill_workers_exit_without_failing_a_request(cluster):
    expected = ask(cluster.router, COMPLETIONS, BODY)
    for worker, trigger in (cluster.decodes[0], cluster.triggers[1]), (cluster.prefill, cluster.triggers[0]):
        trigger.touch()
        for _ in cluster.decodes:
            assert_close(ask(cluster.router, COMPLETIONS, BODY, stream=True), expected)
        assert worker.wait_exit() == 1 and "Traceback" not in worker.log
        assert "the engine stopped: the model's logits turned NaN or infinite, even for a known" in worker.log
    wait_until(lambda: cluster.router.readiness == "degraded")
    wait_until_empty(cluster.decodes[1])
