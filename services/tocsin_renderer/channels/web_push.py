"""Web Push notifications, which have the same fields and limits as mobile push."""

from tocsin_renderer.channels.push import PushRenderer

RENDERER = PushRenderer()
