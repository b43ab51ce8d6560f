// Numbers as people read them, and a colour for each node.

const HUES = [252, 58, 168, 318, 112, 15, 212, 285];

export const count = (number) => number.toLocaleString("en");
export const percent = (fraction) => `${(fraction * 100).toFixed(1)}%`;
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const naturally = new Intl.Collator("en", { numeric: true }).compare;

export function bytes(number) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, number)) / 10));
  return `${(number / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 120) return `${Math.ceil(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export const zonesOf = (nodes) => [...new Set(nodes.map((node) => node.zone))].sort(naturally);

// A zone has a hue, and its nodes run from dark to light around it.
export function coloursOf(nodes) {
  const colours = new Map();
  zonesOf(nodes).forEach((zone, zoneIndex) => {
    const names = nodes.filter((node) => node.zone === zone).map((node) => node.name);
    names.sort(naturally).forEach((name, index) => {
      const shade = (index + 0.5) / names.length - 0.5;
      colours.set(name, `oklch(${0.68 + shade * 0.4} 0.13 ${HUES[zoneIndex % HUES.length] + shade * 30})`);
    });
  });
  return colours;
}
