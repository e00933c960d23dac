// Keeps the view in TensorBoard's own address, under the keys that it leaves to plugins.
const PREFIX = "p.initwatch.";
const NUMBER_OR_LIST = { step: (text) => (/^\d+$/.test(text) ? Number(text) : "last"), overlay: (text) => text.split("\n") };

const parts = () => parent.location.hash.slice(1).split("&");
const isOurs = (part) => part.startsWith(PREFIX);

export function readView() {
  const pairs = [...new URLSearchParams(parts().filter(isOurs).join("&"))];
  const named = pairs.map(([key, text]) => [key.slice(PREFIX.length), text]);
  return Object.fromEntries(named.map(([key, text]) => [key, (NUMBER_OR_LIST[key] ?? String)(text)]));
}

export function writeView(view) {
  const ours = Object.entries(view)
    .map(([key, value]) => [key, [value].flat().join("\n")])
    .filter(([, text]) => text)
    .map(([key, text]) => `${PREFIX}${key}=${encodeURIComponent(text)}`);
  const address = new URL(parent.location);
  address.hash = [...parts().filter((part) => !isOurs(part)), ...ours].join("&");
  if (address.href !== parent.location.href) parent.history.replaceState(parent.history.state, "", address);
}
