import type * as models from "../generated/models.ts";
import { Operations } from "../generated/operations.ts";
import { type Credentials, findCredentials } from "./credentials.ts";
import { type ApiCall, addIdempotencyKey, type RequestOptions, Transport } from "./transport.ts";

export interface ClientOptions extends Partial<Credentials> {
  /** The timeout of each attempt, in milliseconds. Default: 35,000. */
  timeoutMs?: number;
  /** The maximum number of retries of a call. Default: 4. */
  retries?: number;
}

/** The type of each workflow's data, by workflow key. `tocsin schema --typescript` generates it. */
export type WorkflowDataTypes = Record<string, object>;

type OneOrMany<Items extends unknown[]> = Items[number] | readonly Items[number][];
type Targets = OneOrMany<Extract<models.Trigger["to"], unknown[]>>;
/** `data` is optional only if all of its properties are. */
type DataField<Data> = Record<never, never> extends Data ? { data?: Data } : { data: Data };

export type TriggerFields<Data = object> = Omit<models.Trigger, "workflow" | "to" | "data" | "send_at"> &
  DataField<Data> & { to: Targets; send_at?: Date | string | null };

export type BatchTrigger<Workflows = WorkflowDataTypes> = {
  [Key in keyof Workflows]: { workflow: Key } & TriggerFields<Workflows[Key]>;
}[keyof Workflows];

export type SendFields = Omit<models.Send, "key" | "to" | "idempotency_key"> & {
  to: Targets;
  idempotency_key?: string;
};

function buildIdempotentPost(path: string, body: object): ApiCall {
  return { method: "POST", path, body, usesIdempotencyKey: true };
}

/** The API client for servers. Keep one for the lifetime of the program. */
export class Client<Workflows extends WorkflowDataTypes = WorkflowDataTypes> extends Operations {
  protected readonly transport: Transport;
  /** The server's URL. */
  readonly url: string;

  constructor({ timeoutMs = 35_000, retries = 4, ...options }: ClientOptions = {}) {
    super();
    const credentials = findCredentials(options);
    this.url = credentials.url;
    this.transport = new Transport(credentials, timeoutMs, retries);
  }

  /** Run `workflow` for the recipients in `to`. The trigger is durably stored when the promise resolves. */
  trigger<Key extends keyof Workflows & string>(
    workflow: Key,
    fields: TriggerFields<Workflows[Key]>,
    options?: RequestOptions,
  ): Promise<models.Accepted> {
    return this.transport.send(() => buildIdempotentPost("/v1/trigger", { ...fields, workflow }), options);
  }

  /** Submit up to 1,000 triggers. Check each item of the response: it is an `Accepted` or a `Problem`. */
  triggerBatch(
    triggers: readonly BatchTrigger<Workflows>[],
    options?: RequestOptions,
  ): Promise<models.BatchAnswer> {
    return this.transport.send(() => {
      const body = { triggers: triggers.map(addIdempotencyKey) };
      return { method: "POST", path: "/v1/trigger/batch", body, isIdempotent: true };
    }, options);
  }

  /** Send pre-rendered content, subject to policy. Preferences treat `key` as the workflow key. */
  send(key: string, fields: SendFields, options?: RequestOptions): Promise<models.Accepted> {
    return this.transport.send(() => buildIdempotentPost("/v1/send", { ...fields, key }), options);
  }

  /** Cancel unsent messages, selected by `trigger_id` or by `workflow` and `cancellation_key`. */
  cancel(fields: models.Cancel, options?: RequestOptions): Promise<models.Cancelled> {
    return this.transport.send(() => buildIdempotentPost("/v1/cancel", fields), options);
  }

  /** Return policy's decision for each step of `workflow`. No message is sent. */
  explain<Key extends keyof Workflows & string>(
    workflow: Key,
    fields: Omit<models.Explain, "workflow" | "data"> & { data?: Workflows[Key] },
    options?: RequestOptions,
  ): Promise<models.Explanation> {
    const body = { ...fields, workflow };
    return this.transport.send(
      () => ({ method: "POST", path: "/v1/explain", body, isIdempotent: true }),
      options,
    );
  }
}
