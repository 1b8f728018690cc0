"""The router sends image files only where they are needed, keeps them for failover, and routes by them."""

import pytest

from support.models.image_inputs import SPEC, chat_with, plain_image, write_image_tokenizer
from support.servers.fake_servers import FakeServers, next_submit
from support.servers.processes import wait_until
from twostroke.common.page_hashes import extend_page_hashes, prompt_hash
from twostroke.common.protocol.images import PromptImage

CHAT = "/v1/chat/completions"
RED, BLUE = plain_image(512, 256), plain_image(512, 256, "blue")
TAKES_IMAGES = {"images": SPEC, "context_length": 4096}


@pytest.fixture(scope="module")
def image_tokenizer(tmp_path_factory):
    return write_image_tokenizer(tmp_path_factory.mktemp("image_tokenizer"))


@pytest.fixture
def servers(image_tokenizer):
    with FakeServers(image_tokenizer) as servers:
        yield servers


def files_of(submit):
    return [image.data for image in submit.images]


@pytest.mark.parametrize("offset", [0, 15, 16, 37, 47])
def test_an_image_changes_the_page_hashes_from_its_position_on(offset):
    tokens = list(range(80))

    def hashes_with(*contents, step=5):
        images = [PromptImage(offset + 2 * n, 1, bytes([each]) * 32) for n, each in enumerate(contents)]
        hashes = []
        for pages in range(step, 6, step):
            extend_page_hashes(hashes, tokens, 16, pages, b"", images)
        return [*hashes, prompt_hash(tokens, b"", images)]

    def num_shared(one, other):
        assert len(one) == len(other) == 6
        return len(set(one) & set(other))

    assert hashes_with(1, 2) == hashes_with(1, 2, step=1)
    assert (
        num_shared(hashes_with(1), hashes_with(2))
        == num_shared(hashes_with(1), hashes_with())
        == offset // 16
    )
    assert num_shared(hashes_with(1, 2), hashes_with(1, 3)) == (offset + 2) // 16


def test_decode_gets_the_files_only_once_it_has_asked_and_then_once_for_all_samples(servers):
    prefill, decode = (servers.worker(role, **TAKES_IMAGES) for role in ("prefill", "decode"))
    router = servers.router([prefill], [decode], retry_max_retries=1).wait_ready()
    decode.engine.script = None
    with router.begin(CHAT, chat_with(RED) | {"n": 3}) as request:
        submit = next_submit(decode.engine)
        assert files_of(submit) == [None] and files_of(next_submit(prefill.engine)) == [RED]
        for sample in range(3):
            decode.engine.emit(submit, 64, sample=sample)
        decode.engine.script = [64]
        decode.engine.fail(submit, 503, "retracted", needs_images=True)
        status, reply = request.result()
    assert (status, reply["usage"]["completion_tokens"]) == (200, 6)
    assert [(each.resume.output_length, files_of(each)) for each in decode.engine.submits[1:]] == [
        (1, [RED])
    ] * 3
    assert len(decode.engine.image_files) == 1


def test_without_retries_decode_gets_the_files_at_once(servers):
    prefill, decode = (servers.worker(role, **TAKES_IMAGES) for role in ("prefill", "decode"))
    router = servers.router([prefill], [decode], disable_retries=True).wait_ready()
    assert router.post(CHAT, chat_with(RED))[0] == 200
    assert files_of(decode.engine.submits[0]) == [RED]


def test_decode_prefills_a_short_prompt_itself_only_if_it_has_the_pages_of_every_image(servers):
    prefill, decode = (servers.worker(role, **TAKES_IMAGES) for role in ("prefill", "decode"))
    router = servers.router([prefill], [decode], local_prefill_tokens=4096).wait_ready()

    def sent_to_decode(*parts):
        assert router.post(CHAT, chat_with(*parts))[0] == 200
        return decode.engine.submits[-1]

    first = sent_to_decode(RED, "What is this? " * 3)
    assert first.handoff
    decode.engine.cache(first.prompt, first.images)
    wait_until(lambda: not sent_to_decode(RED, "What is this? " * 4).handoff, what="a local prefill")
    assert sent_to_decode(RED, "What is this? " * 4, BLUE).handoff
    assert not decode.engine.image_files


def test_a_worker_without_images_gets_only_text_even_after_a_failure(servers):
    new = [servers.worker(role, **TAKES_IMAGES) for role in ("prefill", "decode")]
    old = [servers.worker(role, context_length=4096) for role in ("prefill", "decode")]
    policies = {"prefill_policy": "round_robin", "decode_policy": "round_robin"}
    router = servers.router([old[0], new[0]], [old[1], new[1]], **policies).wait_ready()
    wait_until(lambda: all(each["is_healthy"] for each in router.call("GET", "/workers")[1]["workers"]))
    for body in [chat_with(RED)] * 4 + [chat_with("Hi")] * 4:
        assert router.post(CHAT, body)[0] == 200
    new[1].engine.script = None
    seen = len(new[1].engine.submits)
    with router.begin(CHAT, chat_with(BLUE)) as request:
        next_submit(new[1].engine, seen)
        new[1].close()
        assert request.result()[0] == 200
    assert (new[0].engine.submits[-1].handoff, files_of(new[0].engine.submits[-1])) == (None, [BLUE])
    assert all(each.engine.submits and not any(map(files_of, each.engine.submits)) for each in old)


def test_during_a_rollout_images_go_to_the_version_that_takes_them(servers):
    new = [servers.worker(role, fingerprint="new", **TAKES_IMAGES) for role in ("prefill", "decode")]
    old = [servers.worker(role, context_length=4096) for role in ("prefill", "decode")]
    router = servers.router([old[0], new[0]], [old[1], new[1]]).wait_ready()
    wait_until(lambda: all(each["is_healthy"] for each in router.call("GET", "/workers")[1]["workers"]))
    assert [router.post(path, chat_with(RED))[0] for path in [CHAT] * 3 + ["/tokenize"]] == [200] * 4
    assert len(new[1].engine.submits) == 3


def test_a_second_turn_goes_to_the_worker_that_holds_its_image(servers):
    prefills = [servers.worker("prefill", **TAKES_IMAGES) for _ in range(2)]
    decode = servers.worker("decode", **TAKES_IMAGES)
    router = servers.router(prefills, [decode]).wait_ready()
    holders = dict(zip((RED, BLUE), prefills, strict=True))
    for file, holder in holders.items():  # both prompts have the same tokens
        router.post(CHAT, chat_with(file))
        holder.engine.cache((submit := decode.engine.submits[-1]).prompt, submit.images)

    def reaches_holder(file):
        body = chat_with(file)
        body["messages"] += [{"role": "assistant", "content": "Red."}, {"role": "user", "content": "Why?"}]
        assert router.post(CHAT, body)[0] == 200
        request_id = decode.engine.submits[-1].request_id
        got = lambda: [w for w in prefills for each in w.engine.submits if each.request_id == request_id]  # noqa: E731
        return wait_until(got) == [holders[file]]

    wait_until(lambda: all(map(reaches_holder, [RED, RED, BLUE, BLUE] * 4)), what="routing by the image")
