import { useEffect, useEffectEvent, useSyncExternalStore } from "react";
import { type InboxFilter, InboxStore } from "../browser/inbox-store.ts";
import { type PreferencesOptions, PreferencesStore } from "../browser/preferences-store.ts";
import type { InboxItem } from "../generated/models.ts";
import { useSharedStore } from "./provider.tsx";

export interface InboxOptions extends InboxFilter {
  /** Called when an item arrives or is replaced. */
  onItem?: ((item: InboxItem) => void) | undefined;
}

export function useInboxStore({ category, unread, onItem }: InboxOptions): InboxStore {
  const store = useSharedStore(
    ["inbox", category, !!unread],
    (client) => new InboxStore(client, { category, unread }),
  );
  const handleItem = useEffectEvent((item: InboxItem) => onItem?.(item));
  useEffect(() => store.onItem((item) => handleItem(item)), [store]);
  return store;
}

/** Return the live state of the inbox, and its actions. */
export function useInbox(options: InboxOptions = {}) {
  const store = useInboxStore(options);
  const state = useSyncExternalStore(store.subscribe, store.getState, store.getState);
  const { markRead, markUnread, markAllRead, markAllSeen, deleteItem, loadMore, refresh } = store;
  return { ...state, markRead, markUnread, markAllRead, markAllSeen, deleteItem, loadMore, refresh };
}

/** Return the state of the preferences, and `save`, which changes them. */
export function usePreferences(options: PreferencesOptions = {}) {
  const store = useSharedStore(
    ["preferences", options.locale, options.includeChannels],
    (client) => new PreferencesStore(client, options),
  );
  const state = useSyncExternalStore(store.subscribe, store.getState, store.getState);
  return { ...state, save: store.save, showOtherChannels: store.showOtherChannels, refresh: store.refresh };
}
