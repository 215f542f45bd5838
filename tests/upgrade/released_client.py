"""Reads every resource of the tenant with the previous release's client, and prints the item counts as JSON.

The previous release's interpreter runs this file. A response that its models reject raises an error.
"""

import json

from tocsin import Client

with Client() as client:
    item_counts = {}
    for name, id_field in {
        **dict.fromkeys(["workflows", "templates", "providers", "campaigns", "audiences"], "key"),
        **dict.fromkeys(["categories", "status_webhooks", "sources"], "key"),
        **dict.fromkeys(["recipients", "suppressions", "messages", "runs", "tenants", "keys"], "id"),
    }.items():
        resource = getattr(client, name)
        items = list(resource.list())
        item_counts[name] = len(items)
        # The oldest items were written by the previous release.
        for index in {*range(len(items))[:20], *range(len(items))[-40:]}:
            resource.get(getattr(items[index], id_field))
    item_counts["inbox"] = len(list(client.inbox.list("ana")))
    item_counts["failures"] = len(list(client.failures.list()))
    item_counts["failure_audit"] = len(list(client.failures.audit()))
    client.messages.stats(bucket="hour")
    client.settings.get()
    client.preferences.get(recipient="ana")
    client.recipients.export("ana")
    client.endpoints.get("ana")
    client.explain("delayed", to="ana")
    print(json.dumps(item_counts))
