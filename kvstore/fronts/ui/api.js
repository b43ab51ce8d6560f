// Requests to the node that served this page.

const ROOT = new URL("../", import.meta.url); // A proxy may mount the node under any path.
const TIMEOUT_MS = 5000;
const STORED_TOKEN = "kvstore-token";

export class Refused extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const reasonFor = (error) =>
  error instanceof Refused ? error.message : `No answer from ${location.host} (${error.message})`;

export const hasToken = () => sessionStorage.getItem(STORED_TOKEN) !== null;
export const useToken = (token) => sessionStorage.setItem(STORED_TOKEN, token);

export const getStatus = () => ask("v1/status");
export const getRing = () => ask("v1/ring");
export const locate = (key) => ask(`v1/locate/?key=${encodeURIComponent(key)}`);
export const listKeys = (query) => ask(`v1/keys?${new URLSearchParams(query)}`);
export const listSnapshots = () => ask("v1/snapshots");
export const listItems = (table, query) => ask(`v1/tables/${table}?${new URLSearchParams(query)}`);

export async function listTables() {
  const tables = [];
  for (let cursor = ""; cursor !== null; ) {
    const page = await ask(`v1/tables?${new URLSearchParams({ cursor })}`);
    tables.push(...page.tables);
    cursor = page.cursor;
  }
  return tables;
}

// One operation, as a batch. There a key is text in JSON, which no browser or proxy rewrites.
export async function run(op) {
  const { results } = await ask("v1/batch", { method: "POST", body: JSON.stringify({ ops: [op] }) });
  return results[0];
}

// Calls `onEvent` with each event's type and key, until the stream ends. An EventSource cannot send a token.
export async function follow(prefix, signal, onEvent) {
  const response = await send(`v1/watch?${new URLSearchParams({ prefix })}`, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const blocks = (rest + chunk.value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      const [, type, data] = block.match(/^event: (\w+)\ndata: ([^\n]*)/) ?? [];
      if (type) onEvent(type, JSON.parse(data).key);
    }
  }
}

async function ask(path, options) {
  return parse(await (await send(path, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) })).text());
}

async function send(path, options) {
  const headers = hasToken() ? { Authorization: `Bearer ${utf8(sessionStorage.getItem(STORED_TOKEN))}` } : {};
  const response = await fetch(new URL(path, ROOT), { ...options, headers });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({})); // A proxy's own errors are no JSON.
  throw new Refused(response.status, problem.detail ?? `The answer was ${response.status}`);
}

// Ring tokens have 64 bits and a JavaScript number keeps 53, so they are read as BigInt.
// The pattern cannot match inside a string, where every quote is escaped.
function parse(text) {
  return JSON.parse(text.replace(/"token":\s*(\d+)/g, '"token":"$1"'), (name, value) =>
    name === "token" && typeof value === "string" ? BigInt(value) : value,
  );
}

// A header takes one character for each byte.
const utf8 = (text) => String.fromCharCode(...new TextEncoder().encode(text));
