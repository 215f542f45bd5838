"""Tocsin's API client, and the classes for defining workflows and templates in Python."""

lazy from tocsin.client.api import AsyncClient, Client
lazy from tocsin.definitions import (
    Branding,
    Campaign,
    Category,
    Layout,
    Preferences,
    Provider,
    Segment,
    Settings,
    Source,
    StatusWebhook,
    Template,
    Workflow,
    Workspace,
)
lazy from tocsin.errors import TocsinError

__all__ = [
    "AsyncClient",
    "Branding",
    "Campaign",
    "Category",
    "Client",
    "Layout",
    "Preferences",
    "Provider",
    "Segment",
    "Settings",
    "Source",
    "StatusWebhook",
    "Template",
    "TocsinError",
    "Workflow",
    "Workspace",
]
