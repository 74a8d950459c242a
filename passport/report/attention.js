// Needs attention: a line for what many devices share, then a row for each device with a problem of its own.

function findingText({kind, classes, ratio, cause}) {
  const names = classes?.split(" ") ?? [], where = names.length > 3 ? `${names[0]} and ${names.length - 1} more classes` : names.join(", ");
  const size = ratio && (kind === "cores" ? `${figure(ratio)}× fewer` : ratio < 1 ? `${figure(1 / ratio)}× faster` : `${figure(ratio)}× slower`);
  const what = [size, where && `in ${where}`].filter(Boolean).join(" ");
  return [h("strong", {}, kind), (what || cause) && `: ${[what, cause].filter(Boolean).join(". Cause: ")}`];
}

function sharedProblem(fleet, kind, own) {
  const devices = [...new Set(own.map(({device}) => device))], kinds = new Set(devices.map(d => d.kind));
  const who = `${count(devices.length, kinds.size > 1 ? "device" : devices[0].kind.toUpperCase())} on ${count(new Set(devices.map(d => d.node)).size, "node")}`;
  const ratio = median(own.map(p => p.ratio).filter(Boolean)), since = own.reduce((first, p) => Math.min(first, p.since ?? Infinity), Infinity);
  const causes = [...Map.groupBy(own, p => p.cause ?? "unknown")].sort(([, a], [, b]) => b.length - a.length);
  return h(
    "p", {class: "shared", "data-key": kind},
    h("strong", {}, kind === "fleet" ? `${who} slowed with the fleet` : `${kind}: ${who}`),
    ratio && `, typically by ${figure(ratio)}×`, since < Infinity && `, since ${when(since)}`,
    `. ${causes.length > 1 ? "Most common cause" : "Cause"}: ${causes[0][0]}. `,
    link({filter: narrowed(fleet, chosen("filter").trim(), kind), device: ""}, "devices-title", {}, "List them"),
  );
}

function drawAttention({fleet, shown, ids, device: selected}) {
  const troubled = fleet.troubled.filter(d => ids.has(d.id)), hidden = fleet.troubled.length - troubled.length;
  const byKind = Map.groupBy(troubled.flatMap(device => device.problems.map(problem => ({...problem, device}))), p => p.kind);
  const shared = new Map([...byKind].filter(([kind, own]) => kind === "fleet" || new Set(own.map(p => p.device)).size > FIRST_ROWS));
  const ownProblems = device => device.problems.filter(p => !shared.has(p.kind)), rows = troubled.filter(d => ownProblems(d).length);
  const unmeasured = shown.filter(d => d.state === "unmeasured").length;
  const since = device => ownProblems(device)[0].since;
  fill(
    "attention",
    [...shared].map(([kind, own]) => sharedProblem(fleet, kind, own)),
    rows.length > 0 && table({
      sort: "sort-attention", rows, key: d => d.id, deviceOf: d => d, selected,
      columns: [
        deviceColumn(d => d), stateColumn, {title: "since", value: since, show: d => when(since(d))},
        {title: "finding", class: "prose", value: d => ownProblems(d)[0].kind, show: d => ownProblems(d).map(p => h("div", {}, findingText(p)))},
      ],
    }),
    !shown.length && note(`0 of ${NUMBER.format(fleet.devices.length)} shown: no device fits the filter.`),
    hidden > 0 && note(`The filter hides ${count(hidden, "device")} that ${hidden === 1 ? "needs" : "need"} attention.`),
    unmeasured > 0 && note(`No probe has measured ${count(unmeasured, "device")} yet. `, link({filter: "unmeasured", device: ""}, "devices-title", {}, "List them")),
    shown.length > 0 && !fleet.troubled.length && !unmeasured && note("No device has a problem on record."),
  );
}
