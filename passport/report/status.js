// The top of the page: how many devices there are, how old the data is, and whether it still arrives.

const OLD_S = 7 * 86400;  // as for a stale device

// `connection` is that of live.js, or null in a file.
function drawStatus(view, connection) {
  const fleet = view?.fleet, filter = chosen("filter").trim();
  const states = [...Map.groupBy(fleet?.devices ?? [], d => d.state)].sort(([a], [b]) => severity(a) - severity(b));
  fill("summary", fleet?.devices.length > 0 && [
    h("span", {}, `${count(fleet.devices.length, "device")} on ${count(fleet.byNode.size, "node")}`),
    states.map(([state, own]) => link({filter: state, device: ""}, null, {class: `state ${state}`, "data-key": state}, `${NUMBER.format(own.length)} ${state}`)),
  ]);
  fill("shown", fleet?.devices.length > 0 && filter && [
    `${NUMBER.format(view.shown.length)} of ${NUMBER.format(fleet.devices.length)} shown `, link({filter: ""}, null, {}, "Show all"),
  ]);
  fill("status", fleet && h("span", {}, fleet.swept_at ? ["Last sweep ", timeAgo(fleet.swept_at)] : fleet.devices.length ? "No sweep has results" : "No sweep yet"), source(fleet, connection));
  fill("warnings", connection?.error && h("p", {"data-key": "stale"}, staleWarning(fleet, connection)), fleet?.swept_at && ageOf(fleet.swept_at) > OLD_S && h(
    "p", {"data-key": "old"}, `The last sweep was ${ago(fleet.swept_at)}, on ${when(fleet.swept_at)}. The fleet may have changed since.`,
  ));
  document.title = `${connection?.error ? "(stale) " : ""}Passport: ${chosen("device") && view?.device ? view.device.label : "the fleet"}`;
}

function source(fleet, connection) {
  if (!connection) return h("span", {}, "File written ", timeAgo(fleet.made_at));
  return h("span", {class: connection.error ? "stale" : "live"}, connection.error ? "Stale" : "Live");
}

function staleWarning(fleet, {error, confirmedAt}) {
  const what = fleet ? `This page is stale: it was last up to date on ${when(confirmedAt)}.` : "There is no data yet.";
  return `${what} It keeps trying. ${error}`;
}
