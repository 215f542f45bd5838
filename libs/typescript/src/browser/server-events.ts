export interface ServerEvent {
  /** Undefined for a comment, which the server sends as a heartbeat. */
  event?: string;
  id?: string;
  data?: string;
}

/** Parse Tocsin's server-sent events. EventSource cannot send an Authorization header. */
export async function* readServerEvents(response: Response): AsyncGenerator<ServerEvent> {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  while (reader) {
    const chunk = await reader.read();
    if (chunk.done) return;
    const blocks = (buffer + chunk.value).split(/\r?\n\r?\n/);
    buffer = blocks.pop() ?? "";
    for (const block of blocks) {
      yield Object.fromEntries(block.split(/\r?\n/).map((line) => line.split(/: (.*)/s, 2)));
    }
  }
}
