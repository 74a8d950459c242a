// The data of data.py as objects, and the view of it that the address asks for.

// Okabe and Ito's colours. Words carry the same meaning, so that none rests on colour alone.
const MODEL_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5d3a9b", "#555555"];
const modelColours = new Map();  // only added to, so that an update changes no model's colour

function colourOf(model) {
  const next = modelColours.size;
  if (!modelColours.has(model)) modelColours.set(model, MODEL_COLOURS[next] ?? `hsl(${Math.round(next * 137.5) % 360}, 60%, 42%)`);
  return modelColours.get(model);
}

// CPUs of one model compare only if they have as many cores.
const variantOf = (model, cores) => cores ? `${model}, ${count(cores, "core")}` : model;
const inOrder = new Intl.Collator("en", {numeric: true}).compare;  // worker-2 before worker-10

function unpack(columns, texts) {
  const rows = Array.from(columns[0]?.[2] ?? [], () => ({}));
  for (const [name, isText, values] of columns) values.forEach((value, i) => { rows[i][name] = isText ? texts[value] : value; });
  return rows;
}

function readFleet(data) {
  const fleet = {...data};
  for (const [name, columns] of Object.entries(data.tables)) fleet[name] = unpack(columns, data.texts);
  fleet.devices.sort((a, b) => inOrder(a.node, b.node));
  fleet.byId = new Map(fleet.devices.map(d => [d.id, d]));
  fleet.byNode = Map.groupBy(fleet.devices, d => d.node);
  fleet.byBench = Map.groupBy(fleet.benches, b => b.bench);
  [...new Set(fleet.devices.map(d => d.model))].sort(inOrder).forEach(colourOf);
  fleet.classes.forEach((kernelClass, index) => { kernelClass.index = index; });

  const [findings, changes] = [fleet.findings, fleet.changes].map(rows => Map.groupBy(rows, row => row.device_id));
  const failed = new Map(fleet.failed.map(probe => [probe.device_id, probe]));
  for (const device of fleet.devices) {
    device.failedProbe = failed.get(device.id);
    device.variant = variantOf(device.model, device.cores);
    device.scores = device.scores.map(score => score && {latency_s: score[0], share: score[1], doubt: score[2]});
    device.findings = findings.get(device.id) ?? [];
    device.changes = changes.get(device.id) ?? [];
    device.problems = problemsOf(device);
    device.names = [device.id, device.node, device.kind, device.model, device.state, ...device.problems.map(p => p.kind)].map(name => name.toLowerCase());
  }
  for (const own of fleet.byNode.values()) {
    for (const alike of Map.groupBy(own, d => d.kind).values()) {
      const whole = d => d.id.replace(`${d.node}/`, ""), short = d => shorten(whole(d), 13);
      const nameOf = new Set(alike.map(short)).size === alike.length ? short : whole;
      for (const d of alike) d.label = `${d.node} · ${alike.length === 1 ? d.kind.toUpperCase() : nameOf(d)}`;
    }
  }
  fleet.names = new Set(fleet.devices.flatMap(d => d.names));
  fleet.troubled = fleet.devices.filter(d => d.problems.length).sort((a, b) => severity(a.state) - severity(b.state) || worstRatio(b) - worstRatio(a));
  return fleet;
}

const STATES = ["quarantined", "failing", "degraded", "missing", "slowed", "suspect", "unmeasured", "healthy", "retired"];
const severity = state => STATES.indexOf(state);
const worstRatio = device => Math.max(...device.problems.map(p => p.ratio ?? 0));

const PROBE_FAILED = "probe failed";

// What is wrong with a device now. A state that no finding explains is dated by the change that led to it.
function problemsOf({findings, changes, state, usable, failedProbe}) {
  const standing = findings.filter(f => f.alarm || f.kind === "suspect").map(f => (
    {...f, since: f.since ?? changes.findLast(change => change.state === f.kind)?.at}
  ));
  // The state changes only after several failures.
  if (failedProbe && usable && !standing.some(f => f.kind === "failing")) standing.push({kind: PROBE_FAILED, since: failedProbe.at, cause: failedProbe.reason});
  const quarantine = state === "quarantined" && changes.findLast(change => change.action === "quarantine");
  if (!quarantine) return standing;
  return [{kind: state, since: quarantine.at, cause: quarantine.reason}, ...standing.filter(f => f.kind !== state)];
}

// Every word must fit. A word that is a whole name fits only that name, so `worker-1` leaves out worker-10.
// So does a word in quotes. Any other word fits the names that contain it, and * in it stands for any text.
function filtered(fleet, filter) {
  const text = filter.trim().toLowerCase(), words = fleet.names.has(text) ? [text] : text.match(/"[^"]+"|[^\s"]+/g) ?? [];
  const tests = words.map(word => {
    const whole = fleet.names.has(word) ? word : /^"(.+)"$/.exec(word)?.[1], parts = word.split("*");
    return whole ? name => name === whole : name => containsInOrder(name, parts);
  });
  return fleet.devices.filter(device => tests.every(test => device.names.some(test)));
}

// A name with spaces in it needs quotes, once it is not the whole filter.
function narrowed(fleet, filter, word) {
  const added = word.includes(" ") ? `"${word}"` : word;
  if (!filter || filter === word || ` ${filter} `.includes(` ${added} `)) return filter || word;
  return `${fleet.names.has(filter.toLowerCase()) ? `"${filter}"` : filter} ${added}`;
}

function containsInOrder(text, parts) {
  let end = 0;
  return parts.every(part => {
    const start = text.indexOf(part, end);
    end = start + part.length;
    return start >= 0;
  });
}

// These two take names as the commands do. A device goes by its id, its node or the start of its id.
function devicesNamed(fleet, name) {
  if (fleet.byId.has(name)) return [fleet.byId.get(name)];
  const text = name.trim().toLowerCase();
  const whole = fleet.byNode.get(name)?.[0] ?? fleet.devices.find(d => d.id.toLowerCase() === text || d.node.toLowerCase() === text);
  return whole ? [whole] : fleet.devices.filter(d => d.id.toLowerCase().startsWith(text));
}

function classNamed(fleet, name) {
  const key = name.trim().toLowerCase().replaceAll("-", "_");
  return fleet.classes.find(c => c.name === key) ?? fleet.classes.find(c => key && c.ops.split(" ").includes(key));
}

function viewOf(fleet) {
  const shown = filtered(fleet, chosen("filter")), ids = new Set(shown.map(d => d.id));
  const named = name => classNamed(fleet, name), fitting = chosen("device") ? devicesNamed(fleet, chosen("device")) : null;
  return {
    fleet, shown, ids,
    device: fitting ? (fitting.length === 1 ? fitting[0] : undefined) : fleet.troubled.find(d => ids.has(d.id)) ?? shown[0],
    kernelClass: named(chosen("class")) ?? named("dense_linear") ?? fleet.classes[0],
    bench: fleet.byBench.has(chosen("bench")) ? chosen("bench") : fleet.benches[0]?.bench,
  };
}

const rateOf = (kernelClass, latency_s) => kernelClass.work ? rate(kernelClass.work / latency_s, kernelClass.unit) : duration(latency_s);
