"""One module per channel, with that channel's rendering, escaping and size limits.

Every channel in `tocsin.models.channels` needs a module of the same name that defines `RENDERER`.
"""

from importlib import import_module

from tocsin.models.base import CHANNELS, Channel
from tocsin_renderer.channels.base import ChannelRenderer

RENDERERS: dict[Channel, ChannelRenderer] = {
    channel: import_module(f"{__name__}.{channel}").RENDERER for channel in CHANNELS
}
