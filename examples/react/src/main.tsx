import { StrictMode } from "react";
import { createRoot } from "react-dom/client";
import { TocsinProvider } from "tocsin/react";
import { callBackend, fetchToken } from "./api.ts";
import { App } from "./app.tsx";
import "./style.css";

const root = createRoot(document.getElementById("root") as HTMLElement);

try {
  const { url, recipient } = await callBackend<{ url: string; recipient: string }>("GET", "/session");
  root.render(
    <StrictMode>
      <TocsinProvider url={url} recipient={recipient} token={fetchToken}>
        <App />
      </TocsinProvider>
    </StrictMode>,
  );
} catch (error) {
  root.render(<p role="alert">{String(error)}</p>);
}
