export * from "../errors.ts";
export type { InboxCounts, InboxItem, PreferencePage, PreferencePageChange } from "../generated/models.ts";
export * from "./client.ts";
export * from "./inbox-store.ts";
export * from "./preferences-store.ts";
export type { StoreState } from "./store.ts";
