"""Labels for the actors that the audit log, the version lists and the timelines show."""

from collections.abc import Iterable

from tocsin.models.audit import ERASED_ACTOR
from tocsin_admin.console.request_context import ConsoleRequest

_FIXED_LABELS = {"admin": "the admin key", "source": "a source rule", ERASED_ACTOR: "an erased recipient"}
_SELECT_KEY_NAMES = "SELECT id, name FROM keys WHERE tenant = $1 AND id = ANY($2)"


async def fetch_actor_labels(console: ConsoleRequest, actors: Iterable[str | None]) -> dict[str, str]:
    """Return the text that names each of `actors`. A key is shown by its name, if it has one."""
    labels = {actor: actor.removeprefix("member:").replace(":", " ", 1) for actor in actors if actor}
    key_ids = [actor.removeprefix("key:") for actor in labels if actor.startswith("key:")]
    keys = await console.runtime.db.fetch(_SELECT_KEY_NAMES, console.tenant, key_ids) if key_ids else []
    return labels | _FIXED_LABELS | {f"key:{id}": f"key “{name}”" for id, name in keys if name}
