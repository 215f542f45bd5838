"""Rendering each approved message, to find the templates that fail. The content is discarded."""

from dataclasses import replace
from functools import partial

from tocsin_cli.simulation.definitions import TENANT
from tocsin_cli.simulation.results import Results, SimulatedDecision, get_event_number
from tocsin_events.messages import RenderRequest
from tocsin_renderer.definitions.template_set import TemplateSet, get_branding_chain
from tocsin_renderer.engine.errors import RenderError
from tocsin_renderer.pipeline.render import get_template_keys
from tocsin_renderer.pipeline.results import RenderResult, render_request
from tocsin_renderer.workers.pool import WORKER_POOL
from tocsin_renderer.workers.turn import UnexpectedError, render_time_slice
from tocsin_runtime.shared_data.references import EMPTY_RESOLVER

_WORKER_BATCH_SIZE = 100


class RenderChecker:
    """Counts each message once it is rendered. As on the server, some templates run in a worker process."""

    def __init__(self, template_set: TemplateSet, results: Results) -> None:
        self._template_set, self._results = template_set, results
        self._queued: list[tuple[RenderRequest, SimulatedDecision]] = []

    def render_and_count(self, request: RenderRequest, decision: SimulatedDecision) -> None:
        try:
            result = render_request(request, self._template_set, EMPTY_RESOLVER)
        except Exception:  # Usually SandboxRequiredError. The worker reports any other error.
            self._queued.append((request, decision))
            if len(self._queued) == _WORKER_BATCH_SIZE:
                self.flush()
        else:
            self._count_result(request, decision, result)

    def flush(self) -> None:
        while queued := self._queued:
            requests = [request for request, _ in queued]
            payloads = [request.to_json() for request in requests]
            generate = partial(render_time_slice, payloads, self._select_definitions(requests), {})
            results = WORKER_POOL.wait_for_results(TENANT, generate)
            for (request, decision), result in zip(queued, results, strict=False):
                self._count_result(request, decision, result)
            del queued[: len(results)]

    def _select_definitions(self, requests: list[RenderRequest]) -> TemplateSet:
        """Return only what `requests` need, because the set is copied to the worker for each call."""
        templates, brandings = self._template_set.templates, self._template_set.brandings
        keys = {key for request in requests for key in get_template_keys(request)}
        owners = {owner for request in requests for owner in get_branding_chain(request.workspace)}
        return replace(
            self._template_set,
            templates={key: templates[key] for key in keys if key in templates},
            brandings={owner: brandings[owner] for owner in owners if owner in brandings},
        )

    def _count_result(
        self, request: RenderRequest, decision: SimulatedDecision, result: RenderResult | UnexpectedError
    ) -> None:
        envelope = request.envelope
        if isinstance(result, RenderError | UnexpectedError):
            template = request.digest.entries[0].template if request.digest else request.template
            text = str(result) if isinstance(result, RenderError) else f"unexpected {result.class_name}"
            self._results.render_errors.add(
                f"{template} ({envelope.channel})", text, get_event_number(envelope.id)
            )
            decision = decision if decision == "depends" else "fail"
        self._results.count_message(envelope, decision)
