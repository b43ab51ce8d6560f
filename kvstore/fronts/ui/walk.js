// Shows where a key lands, and the clockwise walk from there to its owners.

import { byId, html, show } from "./dom.js";
import { percent } from "./format.js";
import { turnOf } from "./ring.js";

export function showWalk({ key, token, owners }, ring, members, colours) {
  const health = new Map(members.map((member) => [member.name, member.health]));
  const zones = new Map(ring.nodes.map((node) => [node.name, node.zone]));
  const names = owners.map((owner) => owner.name);
  const hosts = new Map(ring.nodes.map((node) => [node.name, node.host]));
  const whyPassed = (name) =>
    hosts.get(name) && names.some((owner) => hosts.get(owner) === hosts.get(name))
      ? `host ${hosts.get(name)} has its share`
      : `zone ${zones.get(name)} has its share`;
  const steps = nodesMet(ring, token, names).map((name) => {
    const copy = names.indexOf(name) + 1;
    return html(
      "li",
      { class: copy ? "owner" : "passed", "data-node": name, "--colour": colours.get(name) },
      html("b", {}, name),
      html("small", {}, copy ? `copy ${copy}, zone ${zones.get(name)}` : whyPassed(name)),
      health.get(name) === "down" && html("span", { class: "pill down" }, "down"),
    );
  });
  show(byId("located"), [
    html(
      "p",
      {},
      html("code", { class: "key" }, key),
      " has the token ",
      html("code", { class: "token" }, String(token)),
      `, ${percent(turnOf(token))} of the way round. Clockwise from there:`,
    ),
    html("ol", { class: "walk" }, ...steps),
  ]);
}

// Each node once, up to the last owner.
function nodesMet({ tokens }, token, owners) {
  const first = Math.max(0, tokens.findIndex((entry) => entry.token >= token));
  const met = new Set();
  for (let step = 0; step < tokens.length && !owners.every((owner) => met.has(owner)); step++) {
    met.add(tokens[(first + step) % tokens.length].node);
  }
  return [...met];
}
