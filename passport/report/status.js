// The top of the page: how many devices there are, how old the data is, and whether it still arrives.

const OLD_S = 7 * 86400;  // as for a stale device

// `connection` is that of live.js, or null in a file.
function drawStatus(view, connection) {
  const fleet = view?.fleet, filter = chosen("filter").trim();
  const states = [...Map.groupBy(fleet?.devices ?? [], d => d.state)].sort(([a], [b]) => severity(a) - severity(b));
  const failed = fleet?.devices.filter(d => d.problems.some(p => p.kind === PROBE_FAILED)).length;
  fill("summary", fleet?.devices.length > 0 && [
    h("span", {}, `${count(fleet.devices.length, "device")} on ${count(fleet.byNode.size, "node")}`),
    states.map(([state, own]) => link({filter: state, device: ""}, null, {class: `state ${state}`, "data-key": state}, `${NUMBER.format(own.length)} ${state}`)),
    failed > 0 && link({filter: PROBE_FAILED, device: ""}, null, {class: "state failing", "data-key": PROBE_FAILED}, `${count(failed, "probe")} failed`),
  ]);
  fill("shown", fleet?.devices.length > 0 && filter && [
    `${NUMBER.format(view.shown.length)} of ${NUMBER.format(fleet.devices.length)} shown `, link({filter: ""}, null, {}, "Show all"),
  ]);
  fill("status", fleet && lastSweep(fleet), source(fleet, connection));
  fill("warnings", connection?.error && h("p", {"data-key": "stale"}, staleWarning(fleet, connection)), fleet?.swept_at && ageOf(fleet.swept_at) > OLD_S && h(
    "p", {"data-key": "old"},
    `The last sweep${fleet.swept_in_vain_at ? " with results" : ""} was ${ago(fleet.swept_at)}, on ${when(fleet.swept_at)}. The fleet may have changed since.`,
  ), view && unmetChoices(view).map(text => h("p", {}, text)));
  document.title = `${connection?.error ? "(stale) " : ""}Passport: ${chosen("device") && view?.device ? view.device.label : "the fleet"}`;
}

function lastSweep({swept_at, swept_in_vain_at, devices}) {
  if (swept_in_vain_at) return [
    h("span", {class: "stale"}, "Last sweep ", timeAgo(swept_in_vain_at), " measured nothing"),
    swept_at && h("span", {}, "Last results ", timeAgo(swept_at)),
  ];
  return h("span", {}, swept_at ? ["Last sweep ", timeAgo(swept_at)] : devices.length ? "No sweep has results" : "No sweep yet");
}

// A default must not pass for what the address asked for.
function unmetChoices({fleet, kernelClass, bench}) {
  return [
    kernelClass && chosen("class") && !classNamed(fleet, chosen("class")) && `The store has no results in a class named ${chosen("class")}, so this page shows ${kernelClass.name}.`,
    bench && chosen("bench") && chosen("bench") !== bench && `This page has no bench named ${chosen("bench")}, so it shows the newest.`,
  ].filter(Boolean);
}

function source(fleet, connection) {
  if (!connection) return h("span", {}, "File written ", timeAgo(fleet.made_at));
  return h("span", {class: connection.error ? "stale" : "live"}, connection.error ? "Stale" : "Live");
}

function staleWarning(fleet, {error, confirmedAt}) {
  const what = fleet ? `This page is stale: it was last up to date on ${when(confirmedAt)}.` : "There is no data yet.";
  return `${what} It keeps trying. ${error}`;
}
