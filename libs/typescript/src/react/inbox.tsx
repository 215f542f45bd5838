import { type CSSProperties, useEffect, useLayoutEffect, useRef } from "react";
import { InboxView, type InboxViewOptions } from "../element/inbox-view.ts";
import { type InboxOptions, useInboxStore } from "./hooks.ts";

export interface InboxProps extends InboxOptions, InboxViewOptions {
  className?: string;
  style?: CSSProperties;
}

/** A bell with a live unread count, and a list of items. It looks and behaves like `<tocsin-inbox>`. */
export function Inbox({ className, style, locale, texts, onOpen, ...options }: InboxProps) {
  const store = useInboxStore(options);
  const host = useRef<HTMLSpanElement>(null);
  const view = useRef<InboxView>(null);
  useLayoutEffect(() => {
    if (host.current) view.current ??= new InboxView(host.current);
    view.current?.setOptions({ locale, texts, onOpen });
  });
  useEffect(() => {
    view.current?.setStore(store);
    return () => view.current?.setStore(undefined);
  }, [store]);
  return <span ref={host} className={className} style={style} />;
}
