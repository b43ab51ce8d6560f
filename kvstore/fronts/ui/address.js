// The listed prefix and the open key, in the page's address, so that they can be bookmarked and sent on.
// They are in its fragment, which reaches no proxy and no log.

export const fromAddress = (name) => new URLSearchParams(location.hash.slice(1)).get(name);

export function putInAddress(name, value) {
  if (fromAddress(name) === value) return;
  const parts = new URLSearchParams(location.hash.slice(1));
  parts.set(name, value);
  history.pushState(null, "", `#${parts.toString().replaceAll("%2F", "/")}`);
}
