/* Usage: node server.mjs PORT REDIRECT_URI. The login page takes an account's claims as JSON, and no password. */
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

const [port, redirectUri] = process.argv.slice(2);
const accounts = new Map();
const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [{ client_id: "tocsin", client_secret: "test-secret", redirect_uris: [redirectUri] }],
  claims: { email: ["email", "email_verified"], groups: ["groups"] },
  pkce: { required: () => true },
  // The built-in pages load fonts from another host.
  features: { devInteractions: { enabled: false }, rpInitiatedLogout: { enabled: false } },
  renderError: (context, error) => (context.body = error),
  findAccount: (_, accountId) => ({ accountId, claims: () => accounts.get(accountId) }),
});

async function handleLogin(request, response) {
  if (request.method === "GET") {
    response.setHeader("Content-Type", "text/html");
    return response.end('<form method="post"><input name="claims" aria-label="Claims"><button>Log in</button></form>');
  }
  const claims = JSON.parse(new URLSearchParams(await text(request)).get("claims"));
  if (!claims) return provider.interactionFinished(request, response, { error: "access_denied" });
  accounts.set(claims.sub, claims);
  const grant = new provider.Grant({ accountId: claims.sub, clientId: "tocsin" });
  grant.addOIDCScope((await provider.interactionDetails(request, response)).params.scope);
  const result = { login: { accountId: claims.sub }, consent: { grantId: await grant.save() } };
  return provider.interactionFinished(request, response, result);
}

const handleProtocol = provider.callback();
createServer((request, response) => (request.url.startsWith("/interaction/") ? handleLogin : handleProtocol)(request, response))
  .listen(port, "127.0.0.1", () => console.log("listening"));
