// One device: its history, what happened to it, its speeds and its passport.

const CLASS_COLOURS = ["#332288", "#88ccee", "#44aa99", "#117733", "#999933", "#882255", "#cc6677", "#aa4499"];  // Tol's, unlike the models'
const MOST_MARKS = 6;

function drawDevice({fleet, ids, device}) {
  $("device-section").hidden = !device && !chosen("device");
  $("device-details").hidden = !device;
  fill("device-title", device ? [device.label, " ", stateBadge(device.state)] : "No such device");
  if (!device) {
    const name = chosen("device"), fitting = devicesNamed(fleet, name);
    return fill("device-about", fitting.length
      ? h("p", {class: "about"}, h("span", {}, `${name} fits ${count(fitting.length, "device")}:`), fitting.slice(0, FIRST_ROWS).map(deviceLink))
      : note(`The store has no device named ${name}.`));
  }
  const others = fleet.byNode.get(device.node).filter(d => d !== device);
  fill(
    "device-about",
    h("p", {class: "about"}, modelName(device), code(device.id), device.seen && h("span", {}, "measured ", timeAgo(device.seen))),
    device.failedProbe && h("p", {class: "shared"}, `Its newest probe failed, on ${when(device.failedProbe.at)}: ${device.failedProbe.reason}`),
    others.length > 0 && h("p", {class: "about"}, h("span", {}, "On the same node:"), others.map(deviceLink)),
    !ids.has(device.id) && note("This device does not fit the filter."),
  );
  const events = eventsOf(device);
  drawHistory(fleet, device, events);
  fill("changes", !events.length ? note("No finding or change of state is on record.") : table({
    sort: "sort-changes", rows: events, key: e => `${e.at} ${e.label}`,
    columns: filledColumns([
      {title: "when", value: e => e.at, show: e => when(e.at)}, {title: "what", class: "prose", value: e => e.label, show: e => e.text},
      {title: "ended", value: e => e.ended, show: e => when(e.ended)},
    ], events),
  }));
  const measured = fleet.classes.filter(({index}) => device.scores[index]), scoreOf = ({index}) => device.scores[index];
  fill("results", !measured.length ? note("It has no result on a reference problem.") : table({
    sort: "sort-results", rows: measured, key: c => c.name,
    columns: filledColumns([
      {title: "class", value: c => c.name}, {title: "size", value: c => c.reference_size, show: c => sizeIn(c, c.reference_size)},
      numberColumn("latency", c => scoreOf(c).latency_s, duration),
      {title: "rate", class: "number", value: c => c.work / scoreOf(c).latency_s, show: c => rateOf(c, scoreOf(c).latency_s)},
      {title: "doubt", value: c => doubtText(scoreOf(c).doubt)},
    ], measured),
  }));
  const facts = fleet.facts.map((name, i) => [name, fleet.texts[device.facts[i]]]).filter(([, text]) => text);
  fill("passport", facts.map(([name, text]) => h("div", {"data-key": name}, withUnit(name, text).map((part, i) => h(i ? "dd" : "dt", {}, part)))));
}

// A fact's name ends in its unit.
const FACT_UNITS = [
  ["_bytes_per_s", value => rate(value, "B/s")], ["_bytes", bytes], ["_mhz", value => `${NUMBER.format(value)} MHz`],
  ["_c", value => `${value} °C`], ["_w", value => `${value} W`], ["_quota", value => count(value, "core")],
];

function withUnit(name, text) {
  const [suffix, write] = FACT_UNITS.find(([suffix]) => name.endsWith(suffix)) ?? [];
  const title = suffix && suffix !== "_quota" ? name.slice(0, -suffix.length) : name;
  return [title.replaceAll("_", " "), write ? text.split(" ").map(Number).map(write).join(", ") : text];
}

// Findings and changes of state, the newest first. A mere verdict gets no mark: its finding has one.
function eventsOf({findings, changes}) {
  return [
    ...findings.filter(f => f.since).map(f => ({at: f.since, ended: f.ended, label: `${f.kind}: ${f.cause}`, text: findingText(f), marked: f.kind !== "stale"})),
    ...changes.map(({at, state, action, reason}) => {
      const name = action === "judge" ? `became ${state}` : action;
      return {at, label: reason ? `${name}: ${reason}` : name, text: [h("strong", {}, name), reason && `: ${reason}`], marked: action !== "judge"};
    }),
  ].reverse().sort((a, b) => b.at - a.at);
}

function drawHistory(fleet, device, events) {
  const hasThreads = device.history.some(([, threaded]) => threaded);
  const colour = name => name ? CLASS_COLOURS[fleet.classes.findIndex(c => c.name === name) % CLASS_COLOURS.length] : colourOf(device.model);
  const title = name => name ?? "the class that moved most";
  const traces = device.history.map(([name, threaded, steps, changes]) => {
    let second = 0;
    const times = fleet.texts[steps].split(" ").map(step => second += Number(step)), y = changes.map(change => 1 + change / 1000);
    const label = plotText(title(name)) + (!hasThreads ? "" : threaded ? ", all threads" : ", one thread");
    return {
      name: label, x: times.map(isoTime), y, text: y.map((ratio, i) => `${label}<br>${when(times[i])}: ${figure(ratio)}×`),
      mode: y.length > 60 ? "lines" : "lines+markers", marker: {color: colour(name), size: 5},
      line: {color: colour(name), width: 1.5, dash: hasThreads && !threaded ? "dot" : "solid"},
    };
  });
  const marks = events.filter(e => e.marked).slice(0, MOST_MARKS);
  const hasPast = traces.some(trace => trace.y.length > 1), drawn = traces.length > 0 && (hasPast || marks.length > 0);
  const times = [...traces.flatMap(({x}) => [x[0], x.at(-1)]).map(time => Date.parse(time) / 1000), ...marks.map(e => e.at)];
  const first = Math.min(...times), last = Math.max(...times), margin = Math.max((last - first) / 30, 2);
  plot("history", device.id, drawn ? traces : [], drawn ? {
    height: 280, xaxis: {type: "date", range: [first - margin, last + margin].map(isoTime)},
    yaxis: {ticksuffix: "×", range: [0, 1.3 * Math.max(...traces.flatMap(trace => trace.y))]},
    shapes: marks.map(e => uprightLine(isoTime(e.at))),
    annotations: marks.map((e, row) => lineLabel(isoTime(e.at), row, shorten(e.label, innerWidth < 700 ? 24 : 60), e.at > (first + last) / 2 ? "right" : "left")),
  } : {});
  fill("history-legend", drawn ? [
    legend([...new Set(device.history.map(([name]) => name))].map(name => [colour(name), title(name)])),
    note("Latency on the reference problems, as a multiple of the first measurement. Higher is slower. Times are UTC.", hasThreads && " A solid line is all threads, and a dotted line is one."),
  ] : note(traces.length ? "It has one recent measurement. The next sweep starts its chart." : "It has no recent measurement of a reference problem."));
}
