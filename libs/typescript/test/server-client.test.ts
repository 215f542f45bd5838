import assert from "node:assert/strict";
import { subscribe } from "node:diagnostics_channel";
import { once } from "node:events";
import { mkdirSync, mkdtempDisposableSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { describe, type TestContext, test } from "node:test";
import { Client, type ClientOptions, type TocsinError } from "../src/server/index.ts";
import { type MockResponse, startMockServer } from "./mock-server.ts";

const ACCEPTED: MockResponse = [202, { trigger_id: "1", duplicate: false }];
const UNAVAILABLE: MockResponse = [503, { title: "Unavailable", status: 503, detail: "try again" }];
const NOT_FOUND: MockResponse = [404, { title: "Not Found", status: 404, detail: "no such workflow" }];

for (const name of ["TOCSIN_URL", "TOCSIN_API_KEY", "TOCSIN_ADMIN_KEY"]) delete process.env[name];

async function createClient(context: TestContext, responses: MockResponse[], options: ClientOptions = {}) {
  const mock = await startMockServer(context, ...responses);
  return { ...mock, client: new Client({ url: mock.url, apiKey: "key", retries: 2, ...options }) };
}

describe("requests", { concurrency: true }, () => {
  test("every attempt of a trigger has the same generated idempotency key", async (context) => {
    const { client, requests } = await createClient(context, ["disconnect", UNAVAILABLE, ACCEPTED]);
    assert.deepEqual(await client.trigger("note", { to: "ana" }), ACCEPTED[1]);
    await client.trigger("note", { to: "ana" });
    const keys = requests.map(({ body }) => JSON.parse(body).idempotency_key);
    assert.deepEqual(
      keys.map((key) => key === keys[0]),
      [true, true, true, false],
    );
  });

  test("a batch keeps given idempotency keys and generates the others once", async (context) => {
    const { client, requests } = await createClient(context, [UNAVAILABLE, [202, { items: [] }]]);
    await client.triggerBatch([
      { workflow: "a", to: "ana", idempotency_key: "own" },
      { workflow: "b", to: "ana" },
    ]);
    assert.equal(requests[0]?.body, requests[1]?.body);
    assert.match(requests[0]?.body ?? "", /"idempotency_key":"own".*"idempotency_key":"[\da-f-]{36}"/);
  });

  test("a timeout on every attempt reports the idempotency key", async (context) => {
    const { client } = await createClient(context, ["hang"], { timeoutMs: 300, retries: 0 });
    const error: TocsinError = await client
      .trigger("note", { to: "ana", idempotency_key: "k" })
      .catch((e) => e);
    assert.deepEqual([error.name, error.idempotencyKey], ["UnreachableError", "k"]);
  });

  test("a request that is not idempotent is retried only if it was not processed", async (context) => {
    const body = { tenant: "acme", scopes: ["read" as const] };
    const limited = await createClient(context, [[429, {}], UNAVAILABLE]);
    await assert.rejects(limited.client.createKey(body), { name: "UnavailableError", status: 503 });
    const disconnected = await createClient(context, ["disconnect"]);
    await assert.rejects(disconnected.client.createKey(body), { name: "UnreachableError" });
    assert.deepEqual([limited.requests.length, disconnected.requests.length], [2, 1]);
  });

  test("every attempt of a resend has the same generated idempotency key", async (context) => {
    const { client, requests } = await createClient(context, ["disconnect"], { retries: 1 });
    const error: TocsinError = await client.resendMessage("1").catch((error) => error);
    assert.match(error.idempotencyKey ?? "", /^[\da-f-]{36}$/);
    assert.deepEqual(
      requests.map(({ body }) => JSON.parse(body).idempotency_key),
      [error.idempotencyKey, error.idempotencyKey],
    );
  });

  test("a conditional create or delete is not retried after a lost response", async (context) => {
    const { client, requests } = await createClient(context, ["disconnect", "disconnect", [412, {}]]);
    await assert.rejects(client.putCategory("tips", {}, { ifNoneMatch: "*" }), { name: "UnreachableError" });
    await assert.rejects(client.deleteWorkflow("note", { ifMatch: '"1"' }), { name: "UnreachableError" });
    assert.equal(requests.length, 2);
  });

  test("a source preview is retried, and returns one page because its cursor is in the body", async (context) => {
    const page = { items: [], next: "a" };
    const { client } = await createClient(context, [UNAVAILABLE, [200, page]]);
    assert.deepEqual(await client.previewSource("orders", { since: "2027-01-01T00:00:00Z" }), page);
  });

  test("a refused connection is retried even if the request is not idempotent", async (context) => {
    const { client, server, url } = await createClient(context, [[201, { id: "1" }]], { retries: 5 });
    await once(server.close(), "close");
    const { promise: isRefused, resolve } = Promise.withResolvers();
    subscribe("undici:client:connectError", resolve);
    const result = client.createKey({ tenant: "acme", scopes: ["read"] });
    await isRefused;
    server.listen(Number(new URL(url).port), "127.0.0.1");
    assert.deepEqual(await result, { id: "1" });
  });

  test("a 404 after a lost response to a delete is a success", async (context) => {
    const { client } = await createClient(context, ["disconnect", NOT_FOUND]);
    assert.equal(await client.deleteWorkflow("note"), undefined);
    await assert.rejects(client.deleteWorkflow("note"), {
      name: "NotFoundError",
      message: "no such workflow",
    });
  });

  test("aborting a call ends its retries", async (context) => {
    const { client, server } = await createClient(context, [[503, {}, { "Retry-After": "10" }]]);
    const controller = new AbortController();
    server.on("request", (_, response) => response.on("finish", () => controller.abort(new Error("stop"))));
    await assert.rejects(client.getSettings({ signal: controller.signal }), { message: "stop" });
  });

  test("responses that are not Tocsin's give typed errors, and redirects are not followed", async (context) => {
    const responses: MockResponse[] = [
      [502, "<html>"],
      [200, "<html>"],
      [301, "", { Location: "/other" }],
    ];
    const { client, requests } = await createClient(context, responses, { retries: 0 });
    await assert.rejects(client.getSettings(), {
      name: "UnavailableError",
      message: /returned 502 Bad Gateway/,
    });
    await assert.rejects(client.getSettings(), { name: "UnexpectedResponseError" });
    await assert.rejects(client.getSettings(), { name: "ApiError", status: 301 });
    assert.equal(requests.length, 3);
  });

  test("ids are escaped, and invalid arguments are rejected without a request", async (context) => {
    const { client, requests } = await createClient(context, [[200, {}]]);
    for (const id of ["", ".", "..", "a/b", undefined])
      await assert.rejects(client.getRecipient(id as string), TypeError);
    for (const total of [Number.NaN, new Set([1])]) {
      await assert.rejects(client.trigger("note", { to: "ana", data: { total } }), /"total"/);
    }
    await assert.rejects(
      client.trigger("note", { to: "ana", send_at: new Date("") }),
      /"send_at" is Invalid Date/,
    );
    await client.getRecipient("a b?#%2e");
    assert.deepEqual(
      requests.map(({ url }) => url),
      ["/v1/recipients/a%20b%3F%23%252e"],
    );
  });

  test("pages are fetched on demand", async (context) => {
    const pages: MockResponse[] = [
      [200, { items: [1], next: "a" }],
      [200, { items: [2], next: "b" }],
    ];
    const { client, requests } = await createClient(context, pages);
    for await (const item of client.listMessages({ recipient: "ana" })) if ((item as unknown) === 2) break;
    const expected = "/v1/messages?limit=200&recipient=ana";
    assert.deepEqual(
      requests.map(({ url }) => url),
      [expected, `${expected}&cursor=a`],
    );
  });

  test("the admin key is sent only to routes that need it", async (context) => {
    const { client, requests } = await createClient(context, [[200, {}]], { adminKey: "admin" });
    await client.getTenant("acme");
    await client.getSettings();
    assert.deepEqual(
      requests.map(({ headers }) => headers.authorization),
      ["Bearer admin", "Bearer key"],
    );
  });
});

test("the keys of the credentials file are used only for its URL", async (context) => {
  const { url, requests } = await startMockServer(context, [200, {}]);
  const originalDirectory = process.cwd();
  using directory = mkdtempDisposableSync(`${tmpdir()}/tocsin-`);
  process.chdir(directory.path);
  context.after(() => process.chdir(originalDirectory));
  assert.throws(() => new Client(), { name: "NotConfiguredError", message: /TOCSIN_URL/ });
  mkdirSync(".tocsin");
  writeFileSync(".tocsin/credentials.json", JSON.stringify({ url, api_key: "stored" }));
  await new Client().getSettings();
  assert.equal(requests[0]?.headers.authorization, "Bearer stored");
  assert.throws(() => new Client({ url: `${url}/other` }), /no API key/);
  assert.throws(() => new Client({ url: "localhost:8700", apiKey: "key" }), /needs a scheme/);
  assert.throws(() => new Client({ url, apiKey: "a\nb" }), /whitespace/);
});
