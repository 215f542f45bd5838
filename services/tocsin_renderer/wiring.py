"""The renderer's event handlers, routes and tables."""

from tocsin_events.copy_lookups import CopyLookup, CopyLookupResult
from tocsin_events.engagement import MessageEngaged
from tocsin_events.messages import Delivery, RenderRequest
from tocsin_events.outcomes import Outcome, StepProgress
from tocsin_renderer.handlers import handle_erasure, render_requests, store_requests
from tocsin_renderer.pipeline.preview_copies import delete_unread_lookup_results, store_lookup_results
from tocsin_renderer.routes import branding, layouts, links, templates
from tocsin_renderer.tables import RendererTable
from tocsin_renderer.workers.queue import RenderQueueTask
from tocsin_runtime.service import EventHandler, Service

service = Service(
    name="renderer",
    tables=RendererTable,
    routers=[templates.router, layouts.router, branding.router, links.router],
    handlers=[
        EventHandler(RenderRequest, store_requests, handle_statelessly=render_requests),
        EventHandler(CopyLookupResult, store_lookup_results),
    ],
    publishes=[Delivery, Outcome, StepProgress, MessageEngaged, CopyLookup],
    definition_kinds=["workflow", "workspace", "category"],
    background_tasks=[RenderQueueTask],
    reads_shared_data=True,
    event_columns=[("render_queue", "request")],
    erase_recipient=handle_erasure,
    cleanups=[delete_unread_lookup_results],
)
