import { useState } from "react";
import { Inbox, Preferences, useInbox } from "tocsin/react";
import { callBackend } from "./api.ts";

export function App() {
  const [notice, setNotice] = useState("");
  const { unread, loadError } = useInbox({ onItem: (item) => setNotice(`New: ${item.text}`) });
  const shipOrder = () => callBackend("POST", "/orders").catch((error) => setNotice(String(error)));
  return (
    <>
      <title>{unread ? `(${unread}) Acme` : "Acme"}</title>
      <header>
        <h1>Acme</h1>
        <Inbox
          onOpen={(item, event) => {
            event.preventDefault();
            setNotice(`A router would now show ${item.url}.`);
          }}
        />
      </header>
      <main>
        <button type="button" onClick={shipOrder}>
          Ship an order
        </button>
        <p className="notice" aria-live="polite">
          {loadError?.message ?? notice}
        </p>
        <h2>Notification preferences</h2>
        <Preferences />
      </main>
    </>
  );
}
