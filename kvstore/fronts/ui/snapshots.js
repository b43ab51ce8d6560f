// Lists the snapshots, and says what the schedule is.

import * as api from "./api.js";
import { byId, html, show } from "./dom.js";
import { bytes, duration } from "./format.js";

// A token for metrics, or a cluster in an upgrade, has none to show.
export async function refreshSnapshots() {
  const answer = await api.listSnapshots().catch(() => undefined);
  if (!answer) return;
  const { snapshots, schedule } = answer;
  byId("snapshots-card").hidden = !snapshots.length && !schedule;
  byId("schedule").textContent = schedule ? `every ${duration(schedule.every_s)}, keeping ${schedule.keep}` : "no schedule";
  show(byId("snapshots"), snapshots.reverse().map(rowOf));
}

function rowOf(snapshot) {
  return html(
    "tr",
    {},
    html("th", { scope: "row" }, snapshot.name),
    html("td", {}, new Date(snapshot.taken_at).toLocaleString()),
    html("td", { class: "number" }, bytes(snapshot.bytes)),
    html("td", {}, snapshot.readable ? "yes" : html("b", {}, "no")),
  );
}
