import { once } from "node:events";
import { createServer, type IncomingHttpHeaders } from "node:http";
import type { AddressInfo } from "node:net";
import { text } from "node:stream/consumers";
import type { TestContext } from "node:test";

/** `disconnect` closes the connection after reading the request, and `hang` never responds. */
export type MockResponse =
  "disconnect" | "hang" | [status: number, body?: unknown, headers?: Record<string, string>];

export interface RecordedRequest {
  url: string | undefined;
  headers: IncomingHttpHeaders;
  body: string;
}

/** Serve `responses` in order on a loopback port. The last one repeats. */
export async function startMockServer(context: TestContext, ...responses: MockResponse[]) {
  const requests: RecordedRequest[] = [];
  const server = createServer(async (request, response) => {
    requests.push({ url: request.url, headers: request.headers, body: await text(request) });
    const next = responses[requests.length - 1] ?? responses.at(-1);
    if (next === "disconnect") request.socket.destroy();
    if (!Array.isArray(next)) return;
    const [status, body, headers] = next;
    response.writeHead(status, headers).end(typeof body === "string" ? body : JSON.stringify(body));
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  context.after(() => server.close().closeAllConnections());
  return { url: `http://127.0.0.1:${(server.address() as AddressInfo).port}`, requests, server };
}
