"""A backend that counts what passes through it, for the autoscaler."""

from collections.abc import Collection

from ...common.api.backend import Backend, Listener, ServedModel
from ...common.protocol.engine import Refuse, Submit, TokenEvent
from ...common.protocol.scaling import Traffic


class Metered:
    def __init__(self, backend: Backend) -> None:
        self.role = backend.role
        self._backend, self._traffic = backend, Traffic()

    def take_traffic(self) -> Traffic:
        traffic, self._traffic = self._traffic, Traffic()
        return traffic

    def models(self) -> list[ServedModel]:
        return self._backend.models()

    def model(self, name: str | None = None) -> ServedModel:
        return self._backend.model(name)

    def choose_model(
        self, name: str | None = None, chosen: ServedModel | None = None, adapters: Collection[str] = ()
    ) -> ServedModel:
        return self._backend.choose_model(name, chosen, adapters)

    def submit(self, request: Submit, listener: Listener, model: ServedModel | None = None) -> None:
        output_tokens = 0

        def count(event: TokenEvent) -> None:
            nonlocal output_tokens
            if event.token is not None:
                output_tokens += 1
                self._traffic.output_tokens += 1
                self._traffic.longest_output = max(self._traffic.longest_output, output_tokens)
            if not (event.position or event.sample or event.failure):
                self._traffic.begun += 1
                self._traffic.cached_tokens += event.cached_tokens
            listener(event)

        self._traffic.requests += 1
        self._traffic.prompt_tokens += len(request.prompt)
        self._backend.submit(request, count, model)

    def refuse(self, refusal: Refuse) -> None:
        self._backend.refuse(refusal)

    def cancel(self, request_id: str, sample: int | None = None) -> None:
        self._backend.cancel(request_id, sample)
