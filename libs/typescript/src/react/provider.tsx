import { createContext, type ReactNode, use, useLayoutEffect, useMemo, useRef } from "react";
import { RecipientClient, type RecipientClientOptions } from "../browser/client.ts";

interface Session {
  client: RecipientClient;
  /** Components with the same options share a store. */
  stores: Map<string, unknown>;
}

const SessionContext = createContext<Session | null>(null);

export interface TocsinProviderProps extends RecipientClientOptions {
  children?: ReactNode;
}

/** Provides one recipient's inbox and preferences to the components and hooks inside it. */
export function TocsinProvider({ url, recipient, workspace, token, children }: TocsinProviderProps) {
  // `token` is not a dependency of the session, because an inline function is a new object on each render.
  const latestToken = useRef(token);
  const session = useMemo(() => {
    const getToken = () =>
      typeof latestToken.current === "function" ? latestToken.current() : latestToken.current;
    return {
      client: new RecipientClient({ url, recipient, workspace, token: getToken }),
      stores: new Map(),
      getToken,
    };
  }, [url, recipient, workspace]);
  useLayoutEffect(() => {
    const isReplaced =
      token !== latestToken.current &&
      (typeof token !== "function" || typeof latestToken.current !== "function");
    latestToken.current = token;
    if (isReplaced) session.client.setToken(session.getToken);
  }, [session, token]);
  return <SessionContext value={session}>{children}</SessionContext>;
}

/** Return the provider's store for `key`. The first use creates it. */
export function useSharedStore<Store>(
  key: unknown[],
  createStore: (client: RecipientClient) => Store,
): Store {
  const session = use(SessionContext);
  if (!session) throw new Error("Tocsin's hooks and components must be inside a <TocsinProvider>");
  const name = JSON.stringify(key);
  if (!session.stores.has(name)) session.stores.set(name, createStore(session.client));
  return session.stores.get(name) as Store;
}
