import { Webhook } from "standardwebhooks";
import { NotConfiguredError, TocsinError } from "../errors.ts";
import type { StatusChange } from "../generated/models.ts";

/** The signature or the timestamp of a webhook is missing or invalid. */
export class WebhookVerificationError extends TocsinError {
  override name = "WebhookVerificationError";
}

export interface WebhookEvent<Data = unknown> {
  /** The workflow's key, or `tocsin.status-webhook`. */
  type: string;
  timestamp: string;
  data: Data;
}

export type StatusWebhookEvent = WebhookEvent<StatusChange>;

/**
 * Verify a webhook's signature, and that it is at most 5 minutes old. Return the parsed event.
 *
 * `body` must be the request body as received: the signature does not match JSON that was serialized again.
 */
export function verifyWebhook<Data = unknown>(
  secret: string,
  body: string | Uint8Array,
  headers: Headers | Record<string, string | string[] | undefined>,
): WebhookEvent<Data> {
  if (!secret) throw new NotConfiguredError("secret is empty; pass the endpoint's signing secret");
  if (typeof body !== "string" && !(body instanceof Uint8Array)) {
    throw new TypeError("body must be the raw request body, as a string or bytes; do not parse it first");
  }
  const webhook = new Webhook(secret);
  const headerValues = headers instanceof Headers ? Object.fromEntries(headers) : headers;
  try {
    return webhook.verify(body, headerValues as Record<string, string>) as WebhookEvent<Data>;
  } catch (cause) {
    throw new WebhookVerificationError((cause as Error).message, { cause });
  }
}
