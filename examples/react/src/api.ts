export async function callBackend<Result>(method: string, path: string): Promise<Result> {
  const response = await fetch(`/api${path}`, { method });
  if (!response.ok)
    throw new Error(`${method} /api${path} returned ${response.status}; see the server's log`);
  return response.json();
}

export async function fetchToken(): Promise<string> {
  return (await callBackend<{ token: string }>("POST", "/token")).token;
}
