// Requests to the node that served this page.

const TIMEOUT_MS = 5000;
const STORED_TOKEN = "kvstore-token";

export class Refused extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem(STORED_TOKEN) !== null;
export const useToken = (token) => sessionStorage.setItem(STORED_TOKEN, token);

export const getStatus = () => get("/v1/status");
export const getRing = () => get("/v1/ring");

export async function locate(key) {
  // A browser would resolve these as paths, so the node never gets to refuse them.
  if (key === "." || key === "..") throw new Refused(400, "a key cannot be '.' or '..'");
  return get(`/v1/locate/${encodeURIComponent(key)}`);
}

async function get(path) {
  const headers = hasToken() ? { Authorization: `Bearer ${utf8(sessionStorage.getItem(STORED_TOKEN))}` } : {};
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
  const body = parse(await response.text());
  if (!response.ok) throw new Refused(response.status, body.detail);
  return body;
}

// Ring tokens have 64 bits and a JavaScript number keeps 53, so they are read as BigInt.
// The pattern cannot match inside a string, where every quote is escaped.
function parse(text) {
  return JSON.parse(text.replace(/"token":\s*(\d+)/g, '"token":"$1"'), (name, value) =>
    name === "token" ? BigInt(value) : value,
  );
}

// A header takes one character for each byte.
const utf8 = (text) => String.fromCharCode(...new TextEncoder().encode(text));
