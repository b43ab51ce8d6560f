// Lists the tables of the DynamoDB API, and pages through the items of one.

import * as api from "./api.js";
import { byId, html, show } from "./dom.js";
import { bytes, count, percent } from "./format.js";

const PAGE_ITEMS = 20;
const SHOWN_LENGTH = 2000;

let opened;
let cursors = []; // Those of the pages so far; the last is that of the page that is shown.
let nextCursor;

// A token for metrics, or a cluster in an upgrade, has no tables to show.
export async function refreshTables() {
  const tables = await api.listTables().catch(() => undefined);
  if (!tables) return;
  byId("tables-card").hidden = !tables.length;
  show(byId("tables"), tables.map(rowOf));
  if (!tables.some((table) => table.name === opened)) byId("items-of").hidden = true;
}

function rowOf(table) {
  const indexes = table.indexes.map((index) =>
    index.share_built < 1 ? `${index.name} (building, ${percent(index.share_built)})` : index.name,
  );
  return html(
    "tr",
    {},
    html("th", { scope: "row" }, html("button", { "data-table": table.name }, table.name)),
    html("td", {}, table.keys.join(", ")),
    html("td", { class: "number" }, count(table.items)),
    html("td", { class: "number" }, bytes(table.size_bytes)),
    html("td", {}, table.ttl_attribute),
    html("td", {}, indexes.join(", ")),
  );
}

async function showItems() {
  const asked = [opened, cursors.at(-1)];
  const page = await api.listItems(opened, { limit: PAGE_ITEMS, cursor: asked[1] }).catch((error) => error);
  if (asked[0] !== opened || asked[1] !== cursors.at(-1)) return; // A later question has overtaken this one.
  nextCursor = page.cursor;
  byId("items-of").hidden = false;
  byId("items-title").textContent = opened;
  byId("items-next").disabled = !nextCursor;
  byId("items-back").disabled = cursors.length < 2;
  if (page instanceof Error) return show(byId("items"), [html("li", { class: "notice bad" }, api.reasonFor(page))]);
  const rows = page.items.map((item) => html("li", {}, html("code", {}, shortened(plain({ M: item })))));
  show(byId("items"), rows.length ? rows : [html("li", { class: "muted" }, "No item here.")]);
}

const shortened = (text) => (text.length > SHOWN_LENGTH ? `${text.slice(0, SHOWN_LENGTH)}…` : text);

// Numbers stay text, since JavaScript's would round them.
function plain(value) {
  const [[type, content]] = Object.entries(value);
  const each = (texts) => texts.join(", ");
  if (type === "M") return `{${each(Object.entries(content).map(([name, it]) => `${name}: ${plain(it)}`))}}`;
  if (type === "L") return `[${each(content.map(plain))}]`;
  if (Array.isArray(content)) return `set(${each(content.map((it) => plain({ [type[0]]: it })))})`;
  return { S: JSON.stringify(content), B: `base64(${content})`, NULL: "null" }[type] ?? String(content);
}

byId("tables").addEventListener("click", ({ target }) => {
  if (target.dataset.table === undefined) return;
  [opened, cursors] = [target.dataset.table, [""]];
  showItems();
});

byId("items-next").addEventListener("click", () => {
  if (nextCursor && nextCursor !== cursors.at(-1)) cursors.push(nextCursor);
  showItems();
});

byId("items-back").addEventListener("click", () => {
  if (cursors.length > 1) cursors.pop();
  showItems();
});
