// Lists a prefix as a folder: keys that go on past another slash are one row.

import * as api from "./api.js";

const PAGE_ROWS = 50;

// The rows from `start` on, and where the next page starts. It skips each folder, however many keys that has.
export async function listFolder(prefix, start) {
  const rows = [];
  for (let asked = 0, cursor = ""; asked <= 2 * PAGE_ROWS; asked++) {
    const page = await api.listKeys({ prefix, start, cursor, order: "asc", limit: PAGE_ROWS + 1 });
    for (const key of page.keys) {
      const end = key.indexOf("/", prefix.length) + 1;
      const name = end ? key.slice(0, end) : key;
      if (name === rows.at(-1)?.name) continue;
      if (rows.length === PAGE_ROWS) return { rows, next: name };
      rows.push({ name, isFolder: end > 0 });
    }
    if (!page.cursor) return { rows };
    const skips = page.keys.length && rows.at(-1).isFolder;
    // "0" is the character after the slash.
    [start, cursor] = skips ? [`${rows.at(-1).name.slice(0, -1)}0`, ""] : [start, page.cursor];
  }
  return { rows, next: rows.at(-1)?.name };
}

// The prefixes of the folders that hold this one, from the root down to itself.
export const foldersAbove = (prefix) => [
  "",
  ...Array.from(prefix.matchAll(/\//g), (slash) => prefix.slice(0, slash.index + 1)),
];
