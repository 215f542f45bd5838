import json
import re

from scripts.generate import typescript
from tests.docs.test_examples import PAGES, parse_code_blocks
from tests.support.sinks import HttpSink
from tests.typescript.support import TSC, build_environment, run_command
from tocsin_cli.server.runner import build_openapi_document
from tocsin_cli.typescript.json_schema import to_pascal_case

ROOT = typescript.PACKAGE_DIRECTORY.parents[1]

CLIENT_PROGRAM = """
import assert from "node:assert/strict";
import { Client, ConflictError, ForbiddenError, InvalidError, NotFoundError } from "tocsin";

const client = new Client();
await client.upsertRecipients({ recipients: ["a", "b", "c ü?"].map((id) => ({ id, name: "Old" })) });
assert.equal((await client.patchRecipient("c ü?", { name: null })).name, null);
const recipients = await Array.fromAsync(client.listRecipients({ limit: 2 }));
assert.deepEqual(recipients.map(({ id }) => id).sort(), ["a", "ana", "b", "c ü?"]);

const fields = { to: "ana", data: { text: "Hi" }, idempotency_key: "once" };
const accepted = await client.trigger("note", fields);
assert.deepEqual(await client.trigger("note", fields), { ...accepted, duplicate: true });
await assert.rejects(client.trigger("note", { ...fields, to: "b" }), ConflictError);
const later = await client.trigger("note", { to: "b", send_at: new Date(Date.now() + 3_600_000) });
assert.deepEqual((await client.cancel({ trigger_id: later.trigger_id })).trigger_ids, [later.trigger_id]);
const batch = await client.triggerBatch([{ workflow: "note", to: "b" }, { workflow: "note", to: [] }]);
assert.deepEqual(batch.items.map((item) => "trigger_id" in item), [true, false]);
await client.send("direct", { to: "b", channels: ["in_app"], content: { text: "Hi" } });
const events = await client.publishEvents([{ specversion: "1.0", id: "1", source: "test", type: "unused" }]);
assert.deepEqual(events.items, [{ trigger_ids: [], duplicate: false }]);

const error = await client.putRecipient("a", { email: "invalid" }).catch((error) => error);
assert.ok(error instanceof InvalidError);
assert.deepEqual(Object.keys(error.errors), ["email"]);
await assert.rejects(client.getWorkflow("missing"), NotFoundError);
await assert.rejects(client.listTenants().fetchPage(), ForbiddenError);

let etag: string | undefined;
await client.putCategory("tips", { title: "First" }, { ifNoneMatch: "*" });
await client.getCategory("tips", { onEtag: (value) => void (etag = value) });
await client.putCategory("tips", { title: "Second" }, { ifMatch: etag });
await assert.rejects(client.putCategory("tips", {}, { ifMatch: etag }), { name: "PreconditionFailedError" });
assert.match(await client.exportAuditEntries(), /^"id","at","actor"/);
assert.equal(await client.eraseRecipient("a"), undefined);
"""
WEBHOOK_PROGRAM = """
import assert from "node:assert/strict";
import { Client, verifyWebhook, WebhookVerificationError } from "tocsin";

const { body, headers } = JSON.parse(process.argv[2] ?? "");
const { secret } = await new Client().getEndpointSecret("ana");
assert.deepEqual(verifyWebhook(secret, body, headers).data, { text: "Hi" });
assert.equal(verifyWebhook(secret, Buffer.from(body), new Headers(headers)).type, "note");
assert.throws(() => verifyWebhook(secret, body.replace("Hi", "Ho"), headers), WebhookVerificationError);
assert.throws(() => verifyWebhook(secret, body, {}), WebhookVerificationError);
assert.throws(() => verifyWebhook(secret, JSON.parse(body), headers), /raw request body/);
"""


async def test_client_calls_the_api_and_verifies_its_webhook(api, project):
    (project / "client.ts").write_text(CLIENT_PROGRAM)
    (project / "webhook.ts").write_text(WEBHOOK_PROGRAM)
    await run_command(TSC, cwd=project)
    options = {"cwd": project, "env": build_environment(api)}
    async with HttpSink() as sink:
        await api.create_recipient("ana", webhook=sink.url)
        await api.create_workflow("note", "webhook")
        await run_command("node", "client.ts", **options)
        [request] = await sink.wait_for_requests(1)
    webhook = json.dumps({"body": request.body.decode(), "headers": dict(request.headers)})
    await run_command("node", "webhook.ts", webhook, **options)


async def test_manual_examples_compile_and_run(api, project):
    await api.create_recipient("ana")
    await api.create_workflow("deal-won", "in_app")
    await api.create_workflow("order-shipped", "in_app")
    (project / "workflows.ts").write_text((ROOT / "examples/react/workflows.ts").read_text())
    blocks = [block for page in PAGES for block in parse_code_blocks(page) if block.language in ("ts", "tsx")]
    paths = {project / f"example{index}.{block.language}": block for index, block in enumerate(blocks)}
    for path, block in paths.items():
        path.write_text(block.text)
    await run_command(TSC, cwd=project)
    imports = [f'await import("./{path.name}");' for path, block in paths.items() if block.is_runnable]
    assert imports
    (project / "main.ts").write_text("\n".join(imports))
    await run_command("node", "main.ts", cwd=project, env=build_environment(api))


def test_every_route_with_a_key_has_a_method():
    operations = [value for path in build_openapi_document()["paths"].values() for value in path.values()]
    ids = {operation["operationId"] for operation in operations if "security" in operation}
    assert ids >= typescript.IDEMPOTENT_POSTS | typescript.KEYED_POSTS | typescript.CUSTOM_OPERATIONS
    methods = re.findall(r"^  (\w+)\(", typescript.build_operations(), re.MULTILINE)
    expected = ids - typescript.CUSTOM_OPERATIONS - {"stream_inbox"}
    assert sorted(map(to_pascal_case, methods)) == sorted(map(to_pascal_case, expected))


def test_lock_files_have_no_urls():
    for directory in (typescript.PACKAGE_DIRECTORY, ROOT / "examples/react"):
        assert "://" not in (directory / "package-lock.json").read_text(), "remove `funding` and `resolved`"
