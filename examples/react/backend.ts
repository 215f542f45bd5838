/** The application's server. The API key stays here, and the browser gets only a recipient token. */

import type { IncomingMessage, ServerResponse } from "node:http";
import { Client } from "tocsin";
import type { Workflows } from "./workflows.ts";

// A real application takes the recipient from the request's session.
const RECIPIENT = "ana";

let client: Client<Workflows> | undefined;

async function runRoute(route: string): Promise<object | undefined> {
  client ??= new Client<Workflows>();
  switch (route) {
    case "GET /session":
      return { url: client.url, recipient: RECIPIENT };
    case "POST /token":
      return client.createToken({ recipient: RECIPIENT });
    case "POST /orders":
      return client.trigger("order-shipped", { to: RECIPIENT, data: { order: `A-${Date.now() % 10_000}` } });
  }
}

export async function handleApiRequest(request: IncomingMessage, response: ServerResponse): Promise<void> {
  try {
    const result = await runRoute(`${request.method} ${request.url}`);
    response
      .writeHead(result ? 200 : 404, { "Content-Type": "application/json" })
      .end(JSON.stringify(result));
  } catch (error) {
    console.error(error);
    response.writeHead(502).end();
  }
}
