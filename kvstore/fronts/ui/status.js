// Shows an answer of /v1/status.

import { byId, html, show } from "./dom.js";
import { bytes, count, duration, naturally, percent, plural } from "./format.js";

export function showStatus(status, colours) {
  const cluster = status.cluster_id ? `cluster ${status.cluster_id} · epoch ${status.epoch} · ` : "";
  show(byId("identity"), [`${cluster}seen from ${status.node}`]);
  showVerdict(...verdictOf(status));
  showNotices(status);
  showTotals(status);
  showMove(status);
  showNodes(status.members, colours);
  showHotKeys(status.hot_keys);
}

export function showVerdict(tone, text) {
  show(byId("verdict"), [html("span", { class: `pill ${tone}` }, text)]);
}

function verdictOf({ ready, members, move, settled, warnings }) {
  const having = (health) => members.filter((member) => member.health === health).length;
  if (!ready) return ["down", "not ready"];
  if (having("down")) return ["down", `${plural(having("down"), "node")} down`];
  if (having("suspect")) return ["suspect", `${plural(having("suspect"), "node")} suspect`];
  if (warnings.length || members.some((member) => member.problem)) return ["suspect", "needs attention"];
  if (move) return ["busy", "moving data"];
  return settled ? ["up", "healthy"] : ["busy", "settling"];
}

function showNotices({ problem, members, warnings, last_abort }) {
  const notice = (tone, text) => html("p", { class: `notice ${tone}` }, text);
  show(byId("notices"), [
    problem && notice("bad", problem),
    ...members
      .filter((member) => member.problem && !warnings.some((warning) => warning.includes(member.problem)))
      .map((member) => notice("bad", `${member.name}: ${member.problem}`)),
    ...warnings.map((warning) => notice("", warning)),
    last_abort && notice("", `The last ring change was aborted: ${last_abort}`),
  ]);
}

function showTotals({ members, replicas }) {
  const sum = (field) => members.reduce((total, member) => total + member[field], 0);
  const known = (field, format) => {
    const total = members.reduce((sum, member) => sum + (member.current ? member[field] : 0), 0);
    return `${members.every((member) => member.current) ? "" : "≥ "}${format(total)}`;
  };
  const transactions = members.map((member) => member.current && member.transactions).filter(Boolean);
  const all = (field) => transactions.reduce((total, its) => total + its[field], 0);
  const oldest = Math.max(0, ...transactions.map((its) => its.oldest_open_s));
  const totals = {
    "Nodes up": `${members.filter((member) => member.health === "up").length} of ${members.length}`,
    "Copies of a key": count(Math.min(replicas, Math.round(sum("share")))),
    "Copies stored": known("keys", count),
    "Size": known("bytes", bytes),
    "Requests/s": known("requests_per_s", count),
    "Hints waiting": known("hints", count),
    "Commits": count(all("committed")),
    "Conflicts": count(all("conflicts")),
    "Oldest transaction": oldest >= 1 ? duration(oldest) : "–",
  };
  show(
    byId("totals"),
    Object.entries(totals).map(([name, value]) =>
      html("div", { class: "card" }, html("dt", {}, name), html("dd", {}, value)),
    ),
  );
}

function showMove({ move, members, rebalance_rate }) {
  byId("move").hidden = !move;
  if (!move) return;
  const changing = members.filter((member) => member.state !== "normal");
  const facts = [
    `${bytes(move.bytes_done)} of ${bytes(move.bytes_total)}`,
    `${bytes(move.bytes_per_s)}/s (limit ${bytes(rebalance_rate)}/s a node)`,
    move.eta_s === null ? "time left unknown" : `${duration(move.eta_s)} left`,
  ];
  show(byId("move"), [
    html("h2", {}, "Ring change ", html("small", {}, changing.map((m) => `${m.name} ${m.state}`).join(", "))),
    html("progress", { max: move.bytes_total || 1, value: move.bytes_done, "aria-label": "Bytes moved" }),
    html("p", { class: "muted" }, facts.join(" · ")),
    move.last_error && html("p", { class: "notice" }, `Last error: ${move.last_error}`),
  ]);
}

function showNodes(members, colours) {
  const number = (text) => html("td", { class: "number" }, text);
  const gauge = (member, field, format) => {
    const most = Math.max(...members.map((other) => other[field]));
    return html("td", { class: "number gauge", "--filled": percent(member[field] / (most || 1)) }, format(member[field]));
  };
  const unknown = () => html("td", { class: "number muted", title: "Unknown: it does not answer" }, "?");
  const latencies = ({ health, latency: { ping_ms, sync_ms, loop_lag_ms, peers_ms } }) => {
    const time = (ms) => (ms === null ? "–" : `${count(Math.round(ms))} ms`);
    const peers = Object.entries(peers_ms).map(([name, ms]) => `to ${name}: ${time(ms)}`);
    const ping = html("td", { class: "number", title: peers.join("\n") }, time(ping_ms));
    return [ping, number(time(sync_ms)), number(time(loop_lag_ms))].map((cell) => (health === "down" ? unknown() : cell));
  };
  const sorted = members.toSorted(
    (a, b) => naturally(a.zone, b.zone) || naturally(a.host ?? "", b.host ?? "") || naturally(a.name, b.name),
  );
  const hostRow = (host) => {
    const its = members.filter((member) => member.host === host);
    const up = its.filter((member) => member.health === "up").length;
    const text = `Host ${host}: ${up} of ${plural(its.length, "member")} up`;
    return html("tr", { class: "host" }, html("td", { colspan: 14, class: "muted" }, text));
  };
  const rows = sorted.flatMap((member, index) => [
    member.host && member.host !== sorted[index - 1]?.host && hostRow(member.host),
    html(
      "tr",
      { "data-node": member.name, "--colour": colours.get(member.name) },
      html("th", { scope: "row", title: `${member.name}, version ${member.version ?? "unknown"}` }, member.name),
      html("td", { title: member.zone }, member.zone),
      html(
        "td",
        {},
        html("span", { class: `health pill ${member.health}` }, member.health),
        member.state !== "normal" && html("span", { class: "pill busy" }, member.state),
      ),
      html("td", { class: "muted", title: member.address }, member.address),
      number(count(member.weight)),
      gauge(member, "share", percent),
      ...[
        number(count(member.keys)),
        number(bytes(member.bytes)),
        number(count(member.hints)),
        gauge(member, "requests_per_s", count),
        gauge(member, "replica_operations_per_s", count),
      ].map((cell) => (member.current ? cell : unknown())),
      ...latencies(member),
    ),
  ]);
  show(byId("nodes"), rows);
}

function showHotKeys(hotKeys) {
  const rows = hotKeys.map(({ key, requests_per_s }) =>
    html(
      "li",
      {},
      html("button", { "data-key": key, title: `Locate ${key}` }, key),
      html(
        "span",
        { class: "number gauge", "--filled": percent(requests_per_s / (hotKeys[0].requests_per_s || 1)) },
        count(requests_per_s),
      ),
    ),
  );
  show(byId("hot-keys"), rows.length ? rows : [html("li", { class: "muted" }, "No key stands out just now.")]);
}
