"""Checks two running workers with real hand-offs, which it sends them as a router would."""

import asyncio
import random
from collections.abc import AsyncIterator, Iterator

from ...common.auth.cluster_key import Trust
from ...common.config.router import RouterSettings
from ...common.errors import SetupError
from .finding import Finding
from .handoff_check import EngineConnection, connect_engines, hand_off, with_advice
from .settings import DoctorSettings

_ANSWER_TIMEOUT_S = 5.0
_CHECKED_PAGES = 8


class PairCheck:
    def __init__(self, settings: DoctorSettings, trust: Trust) -> None:
        self._settings = settings
        self._trust = trust
        self._prefill: EngineConnection
        self._decode: EngineConnection

    async def findings(self) -> AsyncIterator[Finding]:
        """Ends at the first failure that leaves nothing more to learn."""
        settings, subject = self._settings, "Workers"
        as_router = RouterSettings(
            prefill=settings.prefill, decode=settings.decode, ssl_ca_certs=settings.ssl_ca_certs
        )
        try:
            async with connect_engines(
                as_router, self._trust, settings.api_key, _ANSWER_TIMEOUT_S, all_replicas=False
            ) as engines:
                self._prefill, self._decode = engines
                for finding in self._descriptions():
                    yield finding
                subject = "Test pages"
                tokens = min(settings.tokens, *(engine.info.context_length - 1 for engine in engines))
                await self._hand_off(min(tokens, _CHECKED_PAGES * self._decode.info.page_size), checksum=True)
                yield Finding("ok", subject, "arrived with the right checksum")
                subject = "Speed"
                yield Finding("ok", subject, await self._measure(tokens))
        except SetupError as error:
            yield Finding("FAIL", subject, with_advice(str(error)))

    def _descriptions(self) -> Iterator[Finding]:
        prefill, decode = self._prefill.info, self._decode.info
        for role, info in (("Prefill", prefill), ("Decode", decode)):
            text = (
                f"{info.model_path} in {info.precision} on {info.device}, "
                f"{info.tp_size * info.pp_size} rank(s), "
                f"{info.disaggregation_transfer_backend} over {info.disaggregation_transfer_path}"
            )
            yield Finding("ok", role, text)
        names = prefill.served_model_name, decode.served_model_name
        if names[0] != names[1] and (prefill.is_name_explicit or decode.is_name_explicit):
            advice = "a router does not pair them, so give both the same --served-model-name"
            yield Finding("FAIL", "Names", f"{names[0]!r} on prefill, {names[1]!r} on decode; {advice}")
        if prefill.fingerprint == decode.fingerprint:
            yield Finding("ok", "Fingerprints", f"both {prefill.fingerprint}")
        else:  # the hand-off's refusal will say in what they differ
            yield Finding(
                "FAIL", "Fingerprints", f"{prefill.fingerprint} on prefill, {decode.fingerprint} on decode"
            )

    async def _measure(self, tokens: int) -> str:
        """By prefill's own counters, which leave the computing out, and take any other traffic in."""
        before = await self._prefill.stats()
        await self._hand_off(tokens, checksum=False)
        after = await self._prefill.stats()
        size = after.kv_transfer_bytes_total - before.kv_transfer_bytes_total
        seconds = after.kv_transfer_seconds_total - before.kv_transfer_seconds_total
        if not size:
            raise SetupError("no page moved, as decode had them all; raise --tokens")
        amount = f"{tokens} tokens, {size / 2**20:.1f} MiB, in {seconds * 1e3:.1f} ms"
        return f"{size / seconds / 1e9:.3g} GB/s: {amount}"

    async def _hand_off(self, tokens: int, checksum: bool) -> None:
        prompt = random.choices(range(self._decode.info.vocab_size), k=tokens)
        try:
            async with asyncio.timeout(self._settings.timeout_s):
                await hand_off(self._prefill, self._decode, prompt, checksum=checksum)
        except TimeoutError:
            limit = f"{self._settings.timeout_s:g} s"
            raise SetupError(f"no answer within {limit}; lower --tokens, or raise --timeout-s") from None
