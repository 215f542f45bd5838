export * from "../errors.ts";
export type * from "../generated/models.ts";
export * from "./client.ts";
export type { PagedList, RequestOptions } from "./transport.ts";
export * from "./webhooks.ts";
