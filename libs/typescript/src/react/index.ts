"use client";

export type {
  InboxFilter,
  InboxItem,
  InboxState,
  PreferencePage,
  PreferencesState,
} from "../browser/index.ts";
export type { InboxTexts } from "../element/texts.ts";
export { useInbox, usePreferences } from "./hooks.ts";
export { Inbox, type InboxProps } from "./inbox.tsx";
export { Preferences, type PreferencesProps } from "./preferences.tsx";
export { TocsinProvider, type TocsinProviderProps } from "./provider.tsx";
