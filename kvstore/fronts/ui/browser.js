// Lists keys by folder, and keeps the list and the open key current.

import { fromAddress, putInAddress } from "./address.js";
import * as api from "./api.js";
import { byId, html, show } from "./dom.js";
import { closeKey, openKey, reloadKey } from "./editor.js";
import { foldersAbove, listFolder } from "./folders.js";

const REDRAW_MS = 300;
const RETRY_MS = 1000;

let prefix;
let starts = []; // Those of the pages so far; the last is that of the page that is shown.
let nextStart;
let following;
let redraw;
const changed = new Set();

export function showAddress() {
  const key = fromAddress("key");
  const wanted = fromAddress("prefix") ?? (key === null ? null : foldersAbove(key).at(-1));
  if (wanted !== null && wanted !== prefix) browse(wanted);
  if (key === null) closeKey();
  else openKey(key).then(() => byId("key-message").scrollIntoView({ block: "nearest" }));
}

function browse(wanted) {
  [prefix, starts] = [wanted, [""]];
  byId("prefix").value = prefix;
  const path = foldersAbove(prefix).map((folder, depth, all) =>
    html("button", { "data-folder": folder }, depth ? folder.slice(all[depth - 1].length) : "All keys"),
  );
  show(byId("folders"), path);
  following?.abort();
  following = new AbortController();
  follow(following.signal);
  list();
}

async function list() {
  const asked = [prefix, starts.at(-1)];
  const page = await listFolder(...asked).catch((error) => error);
  if (asked[0] !== prefix || asked[1] !== starts.at(-1)) return; // A later question has overtaken this one.
  nextStart = page.next;
  byId("keys-next").disabled = !nextStart;
  byId("keys-back").disabled = starts.length < 2;
  if (page instanceof Error) return show(byId("keys"), [html("li", { class: "notice bad" }, api.reasonFor(page))]);
  const rows = page.rows.map(({ name, isFolder }) =>
    html("li", {}, html("button", { [isFolder ? "data-folder" : "data-key"]: name, title: name }, name)),
  );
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

// A list of many folders takes many requests, so the next redraw waits for this one.
async function refresh() {
  const keys = new Set(changed);
  changed.clear();
  reloadKey((key) => keys.has(key) || keys.has(undefined));
  await list();
  redraw = changed.size ? setTimeout(refresh, REDRAW_MS) : undefined;
}

function goTo({ folder, key }) {
  if (folder !== undefined) {
    putInAddress("prefix", folder);
    browse(folder);
  } else if (key !== undefined) {
    putInAddress("key", key);
    openKey(key);
  }
}

addEventListener("hashchange", showAddress);

byId("browse").addEventListener("submit", (event) => {
  event.preventDefault();
  goTo({ folder: byId("prefix").value });
});

byId("open-key").addEventListener("click", () => goTo({ key: byId("prefix").value }));

for (const id of ["keys", "folders"]) byId(id).addEventListener("click", ({ target }) => goTo(target.dataset));

byId("keys-next").addEventListener("click", () => {
  if (nextStart && nextStart !== starts.at(-1)) starts.push(nextStart);
  list();
});

byId("keys-back").addEventListener("click", () => {
  if (starts.length > 1) starts.pop();
  list();
});
