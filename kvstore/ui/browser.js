// Lists keys by prefix, and keeps the list and the open key current.

import * as api from "./api.js";
import { byId, html, show } from "./dom.js";
import { openKey, reloadKey } from "./editor.js";

const PAGE_KEYS = 50;
const REDRAW_MS = 300;
const RETRY_MS = 1000;

let prefix;
let cursors = []; // Those of the pages so far; the last is that of the page that is shown.
let nextCursor;
let following;
let redraw;
const changed = new Set();

async function list() {
  const asked = [prefix, cursors.at(-1)];
  const page = await api.listKeys({ prefix, limit: PAGE_KEYS, cursor: asked[1] }).catch((error) => error);
  if (asked[0] !== prefix || asked[1] !== cursors.at(-1)) return; // A later question has overtaken this one.
  nextCursor = page.cursor;
  byId("keys-next").disabled = !nextCursor;
  byId("keys-back").disabled = cursors.length < 2;
  if (page instanceof Error) return show(byId("keys"), [html("li", { class: "notice bad" }, api.reasonFor(page))]);
  const rows = page.keys.map((key) => html("li", {}, html("button", { "data-key": key, title: key }, key)));
  show(byId("keys"), rows.length ? rows : [html("li", { class: "muted" }, "No key here.")]);
}

// After `ready` everything is read again, so no cursor is needed.
async function follow(signal) {
  const showState = (tone, text) => show(byId("keys-live"), [html("span", { class: `pill ${tone}` }, text)]);
  while (!signal.aborted) {
    await api
      .follow(prefix, signal, (type, key) => {
        if (type === "ready") showState("up", "live");
        changed.add(key);
        redraw ??= setTimeout(refresh, REDRAW_MS);
      })
      .catch(() => {});
    if (!signal.aborted) showState("suspect", "not live");
    await new Promise((resume) => setTimeout(resume, RETRY_MS));
  }
}

function refresh() {
  redraw = undefined;
  list();
  reloadKey((key) => changed.has(key) || changed.has(undefined));
  changed.clear();
}

byId("browse").addEventListener("submit", (event) => {
  event.preventDefault();
  [prefix, cursors] = [byId("prefix").value, [""]];
  following?.abort();
  following = new AbortController();
  follow(following.signal);
  list();
});

byId("open-key").addEventListener("click", () => openKey(byId("prefix").value));

byId("keys").addEventListener("click", ({ target }) => {
  if (target.dataset.key !== undefined) openKey(target.dataset.key);
});

byId("keys-next").addEventListener("click", () => {
  if (nextCursor && nextCursor !== cursors.at(-1)) cursors.push(nextCursor);
  list();
});

byId("keys-back").addEventListener("click", () => {
  if (cursors.length > 1) cursors.pop();
  list();
});
