// Polls the node, and connects the page's forms to it.

import * as api from "./api.js";
import { showAddress } from "./browser.js";
import { byId, html, show } from "./dom.js";
import { coloursOf } from "./format.js";
import { drawNeedle, drawRing, markRing } from "./ring.js";
import { refreshSnapshots } from "./snapshots.js";
import { showStatus, showVerdict } from "./status.js";
import { refreshTables } from "./tables.js";
import { showWalk } from "./walk.js";

const POLL_MS = 1000;
const TABLES_POLL_MS = 2000;
const main = document.querySelector("main");

let members = [];
let colours = new Map();
let ring = { nodes: [], tokens: [] };
let ringDrawnFor; // A cluster and an epoch.
let key; // The last one asked for.
let located;
let pointedAt;

async function poll() {
  // Each status asks every member for a report, so a tab that nobody sees asks for none.
  if (!document.hidden && byId("sign-in").hidden) await refresh().catch(showFailure);
  setTimeout(poll, POLL_MS);
}

async function pollTables() {
  if (!document.hidden && !main.hidden) await Promise.all([refreshTables(), refreshSnapshots()]);
  setTimeout(pollTables, main.hidden ? POLL_MS / 4 : TABLES_POLL_MS);
}

async function refresh() {
  const status = await api.getStatus();
  members = status.members;
  colours = coloursOf(members);
  showStatus(status, colours);
  byId("trouble").hidden = true;
  if (main.hidden) showAddress(); // Only now, since it may have needed a token.
  main.hidden = false;
  main.classList.remove("stale");
  const version = `${status.cluster_id} ${status.epoch}`;
  if (members.some((member) => member.name === status.node) && version !== ringDrawnFor) {
    ring = await api.getRing().catch(unlessForbidden);
    ringDrawnFor = version;
    drawRing(ring, colours);
    if (key !== undefined) await locate(key);
  }
  markRing(members, pointedAt);
  if (located) showWalk(located, ring, members, colours);
}

// A token for metrics sees no ring.
function unlessForbidden(error) {
  if (error.status !== 403) throw error;
  return ring;
}

function showFailure(error) {
  const unauthorized = error.status === 401;
  byId("sign-in").hidden = !unauthorized;
  byId("trouble").hidden = unauthorized;
  if (unauthorized) {
    main.hidden = true;
    showVerdict("suspect", "signed out");
    byId("sign-in-reason").textContent = api.hasToken()
      ? "The node refused that token. Try another."
      : "This cluster needs a token of any role. It is kept until this tab closes.";
    byId("token").focus();
  } else {
    main.classList.add("stale");
    showVerdict("down", "out of date");
    byId("trouble").textContent = `${api.reasonFor(error)}. Trying again.`;
  }
}

async function locate(wanted) {
  key = wanted;
  const answer = await api.locate(wanted).catch((error) => error);
  if (key !== wanted) return; // A later question has overtaken this one.
  located = answer instanceof Error ? undefined : { ...answer, key };
  drawNeedle(located?.token);
  if (located) showWalk(located, ring, members, colours);
  else show(byId("located"), [html("p", { class: "notice bad" }, api.reasonFor(answer))]);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  api.useToken(byId("token").value.trim());
  event.target.reset();
  event.target.hidden = true;
  refresh().catch(showFailure);
});

byId("locate").addEventListener("submit", (event) => {
  event.preventDefault();
  locate(byId("key").value);
});

byId("hot-keys").addEventListener("click", ({ target }) => {
  if (target.dataset.key === undefined) return;
  byId("key").value = target.dataset.key;
  locate(target.dataset.key);
});

document.addEventListener("pointerover", ({ target }) => {
  pointedAt = target.closest("[data-node]")?.dataset.node;
  markRing(members, pointedAt);
});

poll();
pollTables();
