// Draws the ring: token 0 is at the top, and tokens grow clockwise.

import { byId, show, svg } from "./dom.js";
import { plural, zonesOf } from "./format.js";

const OUTER_RADIUS = 196;
const DEPTH = 96;
const BAND_MAX = 36;
const TICKS_MAX = 1600; // Beyond this many, the marks of tokens would hide the colours.

export const turnOf = (token) => Number(token) / 2 ** 64;

export function drawRing(ring, colours) {
  const bands = bandsOf(ring);
  const zoneOf = new Map(ring.nodes.map((node) => [node.name, node.zone]));
  const shapes = new Map(ring.nodes.map((node) => [node.name, []]));
  const ticks = [];
  ring.tokens.forEach(({ token, node, owners }, index) => {
    const start = turnOf(ring.tokens.at(index - 1).token) - (index ? 0 : 1);
    for (const owner of owners) {
      // Copies that share a zone share the depth of its band.
      const sharing = owners.filter((other) => zoneOf.get(other) === zoneOf.get(owner));
      const { outer, depth } = bands.get(zoneOf.get(owner));
      const lane = depth / sharing.length;
      const edge = outer - lane * sharing.indexOf(owner);
      extend(shapes.get(owner), { start, end: turnOf(token), outer: edge, inner: edge - lane });
    }
    const { outer, depth } = bands.get(zoneOf.get(node));
    ticks.push(`M${point(turnOf(token), outer)}L${point(turnOf(token), outer - depth / 4)}`);
  });
  show(byId("bands"), [
    ...[...bands.values()].map(({ outer, depth }) =>
      svg("circle", { class: "track", r: outer - depth / 2, "stroke-width": depth }),
    ),
    ...ring.nodes.map(({ name, zone }) =>
      svg(
        "path",
        { "data-node": name, fill: colours.get(name) ?? "gray", d: shapes.get(name).map(sector).join("") },
        svg("title", {}, `${name}, zone ${zone}`),
      ),
    ),
    ticks.length <= TICKS_MAX && svg("path", { class: "ticks", d: ticks.join("") }),
    svg("text", { y: -OUTER_RADIUS - 7 }, "0 →"),
    svg("text", { class: "large", y: -6 }, plural(ring.nodes.length, "node")),
    svg("text", { y: 16 }, plural(bands.size, "zone")),
    svg("text", { y: 33 }, plural(ring.tokens.length, "token")),
  ]);
}

export function markRing(members, pointedAt) {
  const down = new Set(members.filter((member) => member.health === "down").map((member) => member.name));
  for (const path of byId("bands").querySelectorAll("[data-node]")) {
    const name = path.dataset.node;
    path.classList.toggle("faded", pointedAt === undefined ? down.has(name) : name !== pointedAt);
  }
}

export function drawNeedle(token) {
  if (token === undefined) return show(byId("needle"), []);
  const tip = OUTER_RADIUS + 10;
  const line = `M0 ${-tip}V${DEPTH - OUTER_RADIUS + 4}`;
  show(byId("needle"), [
    svg(
      "g",
      { transform: `rotate(${turnOf(token) * 360})` },
      svg("path", { class: "halo", d: line }),
      svg("path", { d: line }),
      svg("circle", { cy: -tip, r: 5 }),
    ),
  ]);
}

function bandsOf(ring) {
  const zones = zonesOf(ring.nodes);
  const pitch = Math.min(BAND_MAX, DEPTH / zones.length);
  return new Map(zones.map((zone, index) => [zone, { outer: OUTER_RADIUS - index * pitch, depth: pitch * 0.88 }]));
}

// Arcs that touch become one shape, which leaves no seam between them.
function extend(shapes, arc) {
  const last = shapes.at(-1);
  if (last?.end === arc.start && last.outer === arc.outer && last.inner === arc.inner) last.end = arc.end;
  else shapes.push(arc);
}

// In two halves, because one SVG arc cannot be a whole circle.
function sector({ start, end, outer, inner }) {
  const middle = (start + end) / 2;
  const arcTo = (turn, radius, clockwise) => `A${radius} ${radius} 0 0 ${clockwise} ${point(turn, radius)}`;
  return (
    `M${point(start, outer)}${arcTo(middle, outer, 1)}${arcTo(end, outer, 1)}` +
    `L${point(end, inner)}${arcTo(middle, inner, 0)}${arcTo(start, inner, 0)}Z`
  );
}

function point(turn, radius) {
  const angle = turn * 2 * Math.PI;
  return `${(radius * Math.sin(angle)).toFixed(3)} ${(-radius * Math.cos(angle)).toFixed(3)}`;
}
