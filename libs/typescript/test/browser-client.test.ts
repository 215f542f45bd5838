import assert from "node:assert/strict";
import { test } from "node:test";
import { RecipientClient } from "../src/browser/index.ts";
import { formatRelativeTime } from "../src/element/format.ts";
import { INBOX_TEXTS } from "../src/element/texts.ts";
import { INITIAL_TEXTS } from "../src/generated/preference-texts.ts";
import { startMockServer } from "./mock-server.ts";

test("concurrent requests with an expired token cause one refresh", async (context) => {
  const { url, requests, server } = await startMockServer(context, "hang");
  server.on("request", ({ headers }, response) => {
    response.writeHead(headers.authorization === "Bearer token-1" ? 401 : 200).end("{}");
  });
  let tokenCount = 0;
  const client = new RecipientClient({ url, recipient: "ana", token: async () => `token-${++tokenCount}` });
  await Promise.all([1, 2, 3].map(() => client.request("GET", "/v1/inbox/ana")));
  assert.equal(tokenCount, 2);
  assert.equal(requests.at(-1)?.headers.authorization, "Bearer token-2");
});

test("a failure of the token function is not cached, and a rejected new token is not retried", async (context) => {
  const { url, requests } = await startMockServer(context, [401, {}]);
  const results = [() => Promise.reject(new Error("offline")), () => ({ token: "x" })];
  const token = () => (results.shift()?.() ?? "rejected") as string;
  const client = new RecipientClient({ url, recipient: "ana", token });
  await assert.rejects(client.request("GET", "/"), /offline/);
  await assert.rejects(client.request("GET", "/"), { name: "NotConfiguredError" });
  await assert.rejects(client.request("GET", "/"), { name: "UnauthorizedError" });
  assert.equal(requests.length, 2);
});

test("a token function that never settles times out, and is called again", {
  timeout: 5000,
}, async (context) => {
  const { url } = await startMockServer(context, [200, {}]);
  const results = [new Promise<string>(() => {})];
  const client = new RecipientClient({ url, recipient: "ana", token: () => results.shift() ?? "token" });
  context.mock.timers.enable({ apis: ["setTimeout"] });
  const request = client.request("GET", "/");
  context.mock.timers.tick(30_000);
  context.mock.timers.reset();
  await assert.rejects(request, { name: "UnreachableError", message: /token function/ });
  assert.deepEqual(await client.request("GET", "/"), {});
});

test("a forbidden token is not used again", async (context) => {
  const { url, requests } = await startMockServer(context, [403, {}], [200, {}]);
  let tokenCount = 0;
  const client = new RecipientClient({ url, recipient: "ana", token: () => `token-${++tokenCount}` });
  await assert.rejects(client.request("GET", "/"), { name: "ForbiddenError" });
  await client.request("GET", "/");
  assert.equal(requests.at(-1)?.headers.authorization, "Bearer token-2");
});

test("relative times are truncated, and never in the future", () => {
  const now = Date.parse("2027-01-10T12:00:00Z");
  const timestamps = ["2027-01-10T12:05:00Z", "2027-01-10T10:01:00Z", "2027-01-07T12:00:00Z"];
  assert.deepEqual(
    timestamps.map((timestamp) => formatRelativeTime(timestamp, now, "en")),
    ["now", "1 hour ago", "3 days ago"],
  );
});

test("the inbox has the languages of the recipients' pages, and every count has its placeholder", () => {
  assert.deepEqual(Object.keys(INBOX_TEXTS).sort(), Object.keys(INITIAL_TEXTS).sort());
  for (const { unread, messages } of Object.values(INBOX_TEXTS)) {
    for (const text of [unread, messages]) assert.match(text, /\{count\}/);
  }
});
