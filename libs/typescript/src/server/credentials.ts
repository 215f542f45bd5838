import { readFileSync } from "node:fs";
import { NotConfiguredError } from "../errors.ts";

const CREDENTIALS_FILE = ".tocsin/credentials.json";

export interface Credentials {
  /** Default: TOCSIN_URL, else the URL in .tocsin/credentials.json. */
  url: string;
  /** Default: TOCSIN_API_KEY, else the key in .tocsin/credentials.json. */
  apiKey: string;
  /** For tenants, keys, sources and the clock. Default: TOCSIN_ADMIN_KEY, else the file's. */
  adminKey: string;
}

function readCredentialsFile(): Credentials {
  try {
    const fields = JSON.parse(readFileSync(CREDENTIALS_FILE, "utf8"));
    return { url: fields.url, apiKey: fields.api_key ?? "", adminKey: fields.admin_key ?? "" };
  } catch (cause) {
    const reason = (cause as NodeJS.ErrnoException).code === "ENOENT" ? "does not exist" : "cannot be read";
    throw new NotConfiguredError(
      `set TOCSIN_URL and TOCSIN_API_KEY, or run \`tocsin up\` in this directory: ${CREDENTIALS_FILE} ${reason}`,
    );
  }
}

function addStoredCredentials(explicit: Credentials): Credentials {
  try {
    const stored = readCredentialsFile();
    // Send the stored keys only to the stored URL.
    if (explicit.url && explicit.url !== stored.url) return explicit;
    const { apiKey, adminKey } = explicit;
    return { url: stored.url, apiKey: apiKey || stored.apiKey, adminKey: adminKey || stored.adminKey };
  } catch (error) {
    if (explicit.url) return explicit;
    throw error;
  }
}

/** Read each value from `options`, else from its environment variable, else from CREDENTIALS_FILE. */
export function findCredentials(options: Partial<Credentials>): Credentials {
  const getValue = (option: string | undefined, name: string) => (option || process.env[name] || "").trim();
  const credentials = addStoredCredentials({
    url: getValue(options.url, "TOCSIN_URL").replace(/\/+$/, ""),
    apiKey: getValue(options.apiKey, "TOCSIN_API_KEY"),
    adminKey: getValue(options.adminKey, "TOCSIN_ADMIN_KEY"),
  });
  const { url, apiKey, adminKey } = credentials;
  if (!/^https?:\/\/[^\s/?#@]+(\/[^\s?#]*)?$/.test(url) || !URL.canParse(url)) {
    throw new NotConfiguredError("the URL needs a scheme and no credentials, e.g. http://127.0.0.1:8700");
  }
  if (!apiKey && !adminKey)
    throw new NotConfiguredError(`no API key is configured for ${url}; set TOCSIN_API_KEY`);
  if (/[^!-~]/.test(apiKey + adminKey)) {
    throw new NotConfiguredError("a key must not contain whitespace or non-ASCII characters");
  }
  return credentials;
}
