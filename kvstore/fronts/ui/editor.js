// Shows one key, and changes it only if nobody else has meanwhile.

import * as api from "./api.js";
import { byId, html, show } from "./dom.js";
import { bytes } from "./format.js";

const TEXT_BYTES_MAX = 256 * 1024;
const HEX_BYTES_MAX = 256;
const READABLE = [200, 404, 409];

const editor = byId("value");
let wanted; // The key that was last asked for.
let opening; // The last read that was begun to fill the editor.
let held; // What the editor was filled from.
let filledWith;

export async function openKey(key, message) {
  wanted = key;
  const read = Promise.all([
    api.run({ op: "get", key, quorum: "strict" }).catch((error) => ({ detail: api.reasonFor(error) })),
    api.locate(key).catch(() => ({ owners: [] })),
  ]);
  opening = read;
  const [found, located] = await read;
  if (read !== opening || key !== wanted) return;
  byId("opened").hidden = !READABLE.includes(found.status);
  tell(byId("opened").hidden ? found.detail : message, byId("opened").hidden ? "bad" : "up");
  if (!byId("opened").hidden) draw({ ...found, key }, located.owners);
}

export function closeKey() {
  wanted = undefined;
  byId("opened").hidden = true;
  tell();
}

export async function reloadKey(hasChanged) {
  await opening; // It may have read the key before this change.
  const shown = held;
  if (!shown || shown.key !== wanted || !hasChanged(wanted)) return;
  const found = await api.run({ op: "get", key: wanted, quorum: "strict" }).catch(() => shown);
  if (held !== shown || shown.key !== wanted || found.context === shown.context) return;
  if (editor.value === filledWith) openKey(wanted);
  else tell("The key has changed since you began to edit it. Open it again to see how.", "");
}

function draw(found, owners) {
  held = found;
  const versions = found.siblings ?? (found.status === 200 ? [found] : []);
  const texts = versions.map(textOf);
  const state = ["absent", "one value"][versions.length] ?? `${versions.length} siblings; saving replaces them all`;
  show(byId("opened-key"), [found.key]);
  show(byId("opened-facts"), [`${state} · owners: ${owners.map((owner) => owner.name).join(", ")}`]);
  show(
    byId("versions"),
    versions.map((version, index) =>
      html(
        "li",
        {},
        html("small", {}, factsOf(version)),
        (versions.length > 1 || texts[index] === undefined) && html("pre", {}, texts[index] ?? hexOf(version)),
      ),
    ),
  );
  editor.hidden = byId("save-key").hidden = texts.includes(undefined);
  byId("delete-key").hidden = !versions.length;
  editor.value = filledWith = texts[0] ?? "";
}

function factsOf({ value, content_type, content_encoding, written_at, expires_at }) {
  const deadline = expires_at ? `expires ${expires_at}` : "no deadline";
  const facts = [bytes(atob(value).length), content_type, content_encoding, `written ${written_at}`, deadline];
  return facts.filter(Boolean).join(" · ");
}

const bytesOf = (binary) => Uint8Array.from(binary, (character) => character.charCodeAt(0));

// Undefined for what a text area would not give back byte for byte.
function textOf({ value, content_encoding }) {
  const binary = atob(value);
  if (content_encoding || binary.length > TEXT_BYTES_MAX || /[\0\r]/.test(binary)) return undefined;
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytesOf(binary));
  } catch {
    return undefined;
  }
}

function hexOf({ value }) {
  const binary = atob(value);
  const hex = Array.from(bytesOf(binary.slice(0, HEX_BYTES_MAX)), (byte) => byte.toString(16).padStart(2, "0"));
  return `Not editable as text: ${hex.join(" ")}${binary.length > HEX_BYTES_MAX ? " …" : ""}`;
}

function tell(text, tone) {
  show(byId("key-message"), [text && html("p", { class: `notice ${tone}` }, text)]);
}

// Siblings match no ETag, so there the context stands in for it.
function conditionOf({ status, etag, context }) {
  return { 200: { if_match: etag }, 404: { if_none_match: "*" }, 409: { context } }[status];
}

async function change(op, done) {
  const { key } = held;
  const result = await api
    .run({ ...op, key, ...conditionOf(held) })
    .catch((error) => ({ detail: `${api.reasonFor(error)}. The change may still take effect.` }));
  if (result.status === 204) openKey(key, done);
  else if (result.status === 412) tell("Nothing was changed, since someone else changed the key first.", "bad");
  else tell(result.detail, "bad");
}

function faultOf(text, contentType = "") {
  if (!/^[^;]*[/+]json\s*(;|$)/i.test(contentType)) return undefined;
  try {
    JSON.parse(text);
  } catch (error) {
    return `The value has the type ${contentType}, but is not valid JSON: ${error.message}.`;
  }
}

byId("save-key").addEventListener("click", () => {
  const { content_type } = held.siblings?.[0] ?? held;
  const fault = faultOf(editor.value, content_type);
  if (fault && !confirm(`${fault}\n\nSave it anyway?`)) return tell(`Not saved. ${fault}`, "bad");
  const ttl = held.status === 200 ? "keep" : undefined;
  change({ op: "put", text: editor.value, content_type, ttl }, "Saved.");
});

byId("delete-key").addEventListener("click", () => {
  if (confirm(`Delete ${held.key}?`)) change({ op: "delete" }, "Deleted.");
});
