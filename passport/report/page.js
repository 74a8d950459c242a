"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const $ = id => document.getElementById(id);
// Okabe and Ito's colours. Marks and words carry the same meaning, so that none rests on colour alone.
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#777777"];
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "cross", "x", "star", "triangle-down"];
const MARKS = {healthy: "✓", suspect: "?", slowed: "▽", degraded: "▼", failing: "✕", quarantined: "✕", missing: "!"};
const PAGE = 25, LABELLED = 40;

const devices = data.devices.map(([id, node, kind, model, state, seen, scores, facts, history]) => ({
  id, node, kind, model, state, seen, scores, facts, history,
  words: `${id} ${node} ${kind} ${model} ${state}`.toLowerCase(),
}));
const byId = new Map(devices.map(d => [d.id, d]));
let shown = devices;

// Plotly reads some tags in its texts.
const plain = text => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const short = (text, most) => text.length > most ? text.slice(0, most - 1) + "…" : text;
const when = second => second ? new Date(second * 1000).toISOString().slice(0, 16).replace("T", " ") : "";
const figure = value => value == null ? "" : String(Number(value.toPrecision(value < 0.1 ? 2 : 3)));
// A score is [latency, speed relative to the best, why it is doubtful if it is].
const marked = score => score?.[1] ? figure(score[1]) + (score[2] ? "?" : "") : "";
const median = values => {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[sorted.length - 1 >> 1] + sorted[sorted.length >> 1]) / 2;
};
const style = i => ({line: {color: COLOURS[i % 8]}, marker: {color: COLOURS[i % 8], symbol: SYMBOLS[(i + (i >> 3)) % 8]}});

function add(parent, tag, text) {
  const element = parent.appendChild(document.createElement(tag));
  if (text != null) element.textContent = text;
  return element;
}

function plot(id, traces, layout) {
  const base = {height: 340, margin: {l: 60, r: 10, t: 10, b: 45}, legend: {orientation: "h", y: -0.22}, font: {family: "system-ui, sans-serif"}};
  return Plotly.react(id, traces, {...base, ...layout}, {responsive: true, displayModeBar: false});
}

// A column is [title, the value to sort by, how to write it].
function table(id, columns, rows, deviceOf, ifEmpty) {
  let order = null, descending = false, most = PAGE;
  function draw() {
    $(id).replaceChildren();
    if (!rows.length) return add($(id), "p", ifEmpty);
    const element = add($(id), "table"), head = add(add(element, "thead"), "tr"), body = add(element, "tbody");
    for (const column of columns) {
      const cell = add(head, "th");
      if (column === order) cell.ariaSort = descending ? "descending" : "ascending";
      add(cell, "button", column[0]).onclick = () => {
        descending = column === order && !descending;
        order = column;
        rows = rows.toSorted((a, b) => {
          const x = column[1](a), y = column[1](b);
          return x == null || y == null ? (x == null) - (y == null) : (descending ? -1 : 1) * ((x > y) - (x < y));
        });
        draw();
      };
    }
    for (const row of rows.slice(0, most)) {
      const line = add(body, "tr");
      for (const [title, value, write = v => v ?? ""] of columns) {
        const cell = add(line, "td", write(value(row), row));
        cell.title = value(row) ?? "";
        if (title === "state") cell.className = value(row);
      }
      if (!deviceOf) continue;
      line.tabIndex = 0;
      line.onclick = () => select(deviceOf(row), true);
      line.onkeydown = event => event.key === "Enter" && line.onclick();
    }
    if (rows.length > most) add($(id), "button", `Show more (${rows.length - most} left)`).onclick = () => { most *= 4; draw(); };
  }
  draw();
}

const STATE = ["state", row => row.state, state => `${MARKS[state] ?? ""} ${state}`];
const FINDING = [
  ["finding", f => f.kind], ["class", f => f.kernel_class], ["since (UTC)", f => f.since, when],
  ["latency ×", f => f.ratio, figure], ["cause", f => f.cause],
];

// One line for a device's findings of one kind, with the worst ratio, which comes first.
const merged = findings => [...Map.groupBy(findings, f => `${f.device_id} ${f.kind} ${f.cause} ${f.resolved_at}`).values()].map(own => (
  {...own[0], kernel_class: own.length > 3 ? `${own[0].kernel_class} and ${own.length - 1} more` : own.map(f => f.kernel_class).join(", ")}
));

function drawTables() {
  const ids = new Set(shown.map(d => d.id));
  const open = merged(data.findings.filter(f => f.active && f.kind !== "speedup" && ids.has(f.device_id)));
  table("attention", [["node", f => f.node], ["device", f => f.device_id], STATE, ...FINDING], open, f => byId.get(f.device_id),
    devices.length ? "Nothing." : "The store is empty. `passport sweep` fills it.");
  if (data.more_findings) add($("attention"), "p", `${data.more_findings} more findings are left out: see \`passport drift --all\`.`);
  table("devices", [
    ["node", d => d.node], ["device", d => d.id, id => short(id, 14)], ["model", d => d.model, model => short(model, 22)], STATE, ["measured (UTC)", d => d.seen, when],
    ...data.classes.map((name, c) => [name, d => d.scores[c]?.[1], (_, d) => marked(d.scores[c])]),
  ], shown, d => d, "No device fits the filter.");
}

function drawHeat() {
  const c = $("class").selectedIndex;
  const rows = shown.filter(d => d.scores.some(s => s?.[1])).sort((a, b) => (b.scores[c]?.[1] ?? 0) - (a.scores[c]?.[1] ?? 0));
  const labelled = rows.length <= LABELLED, scores = rows.map(d => data.classes.map((_, k) => d.scores[k]?.[1] ?? null));
  const ticks = [1, 0.5, 0.2, 0.1, 0.01, 0.001, 0.0001], least = scores.flat().reduce((a, b) => Math.min(a, b ?? 1), 0.5);
  const names = rows.map(d => plain(`${short(d.node, 22)} · ${short(d.model, 30)}`));
  plot("heat", [{
    type: "heatmap", x: data.classes.map(plain), z: scores.map(row => row.map(s => s && Math.log10(s))),
    zmin: Math.log10(least), zmax: 0, colorscale: "Cividis", xgap: 2, ygap: labelled ? 2 : 0, hoverongaps: false,
    text: rows.map(d => d.scores.map(marked)), texttemplate: labelled ? "%{text}" : "",
    customdata: names.map(name => data.classes.map(() => name)), hovertemplate: "%{customdata}<br>%{x}: %{text} of the best<extra></extra>",
    colorbar: {tickvals: ticks.map(Math.log10), ticktext: ticks, thickness: 12}, showscale: rows.length > 4,
  }], {
    height: labelled ? 50 + 34 * Math.max(rows.length, 1) : 480, margin: {l: 10, r: 10, t: 30, b: 10},
    xaxis: {side: "top", type: "category", showgrid: false, ticks: "", automargin: true},
    yaxis: {
      autorange: "reversed", showgrid: false, zeroline: false, automargin: true, ticks: "",
      ...labelled ? {tickvals: rows.map((_, i) => i), ticktext: names} : {tickvals: null, title: {text: `devices, by speed in ${plain(data.classes[c])}`}},
    },
  }).then(chart => {
    chart.removeAllListeners("plotly_click");
    chart.on("plotly_click", event => select(rows[event.points[0].pointIndex[0]], true));
  });
}

function drawCurves() {
  const {lines, overtakes} = data.curves[$("class").value] ?? {lines: [], overtakes: {}}, models = new Set(shown.map(d => d.model));
  const traces = lines.flatMap((line, i) => !models.has(line.model) ? [] : [
    {name: plain(short(line.model, 34)), x: line.size, y: line.latency_s, ...style(i)},
    ...line.kind === "gpu" ? [{name: plain(short(line.model, 24)) + ", with copies", x: line.size, y: line.round_trip_s, ...style(i), line: {color: COLOURS[i % 8], dash: "dot"}}] : [],
  ]);
  const marks = [[overtakes.latency_s, "GPU ahead"], [overtakes.round_trip_s, "with copies"]].filter(([size]) => size);
  const from = size => size ? `from size ${size.toLocaleString("en")}` : "at no measured size";
  $("overtakes").textContent = new Set(lines.map(line => line.kind)).size < 2 ? "Each model's median device, in float32." :
    `The best GPU overtakes the best CPU ${from(overtakes.latency_s)}; with copies from and to the host, ${from(overtakes.round_trip_s)}.`;
  plot("curves", traces, {
    showlegend: true, xaxis: {type: "log", title: {text: "size"}, dtick: 1, exponentformat: "SI"}, yaxis: {type: "log", title: {text: "seconds"}, exponentformat: "SI", dtick: 1},
    shapes: marks.map(([x]) => ({type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: {dash: "dash", width: 1}})),
    annotations: marks.map(([x, text], i) => ({x: Math.log10(x), yref: "paper", y: 1 - 0.08 * i, text, showarrow: false, xanchor: "left"})),
  });
}

function drawSpread() {
  const c = $("class").selectedIndex, wanted = new Set(shown);
  const traces = [...Map.groupBy(devices.filter(d => d.scores[c]), d => d.model)].map(([model, all], i) => {
    const usual = median(all.map(d => d.scores[c][0])), own = all.filter(d => wanted.has(d));
    return {
      type: "box", name: plain(`${short(model, 30)} (${own.length})`), x: own.map(d => usual / d.scores[c][0]), text: own.map(d => plain(d.id)),
      boxpoints: own.length > 50 ? "outliers" : "all", pointpos: 0, hoveron: "points", hoverinfo: "x+text", ...style(i),
    };
  });
  plot("spread", traces.filter(trace => trace.x.length), {showlegend: false, yaxis: {automargin: true, type: "category"}, xaxis: {title: {text: "speed over the model's median"}}});
}

function select(device, scroll) {
  $("history-title").textContent = `History of ${device.id}`;
  $("passport-title").textContent = `Passport of ${device.node}`;
  const findings = data.findings.filter(f => f.device_id === device.id && f.since);
  const marks = [...new Map(findings.map(f => [when(f.since), f])).entries()].slice(0, 8), stamp = second => new Date(second * 1000).toISOString();
  plot("history", Object.entries(device.history).map(([name, [steps, y]], i) => {
    let second = 0;
    return {name: plain(name), mode: y.length > 60 ? "lines" : "lines+markers", x: steps.map(step => stamp(second += step)), y, ...style(i)};
  }), {
    showlegend: true, yaxis: {title: {text: "latency ×"}, rangemode: "tozero"}, xaxis: {type: "date"},
    shapes: marks.map(([, f]) => ({type: "line", x0: stamp(f.since), x1: stamp(f.since), yref: "paper", y0: 0, y1: 1, line: {dash: "dash", width: 1}})),
    annotations: marks.map(([, f], i) => ({x: stamp(f.since), yref: "paper", y: 0.02 + 0.08 * i, text: plain(short(`${f.kind}: ${f.cause}`, 44)), showarrow: false, xanchor: "right"})),
  });
  table("changes", [...FINDING, ["ended (UTC)", f => f.resolved_at, when]], merged(findings), null, "No change was found.");

  const own = devices.filter(d => d.node === device.node), element = document.createElement("table");
  const rows = [
    ["device", d => d.id], ["model", d => d.model], ["state", d => d.state],
    ...data.facts.map((name, i) => [name, d => data.texts[d.facts[i]]]),
  ];
  for (const [name, value] of rows.filter(([, value]) => own.some(value))) {
    const line = add(element, "tr");
    for (const text of [name, ...own.map(value)]) add(line, "td", text);
  }
  $("passport").replaceChildren(element);
  if (scroll) $("history-title").parentElement.scrollIntoView();
}

function draw() {
  const words = $("filter").value.toLowerCase().split(/\s+/);
  shown = devices.filter(d => words.every(word => d.words.includes(word)));
  drawTables();
  drawHeat();
  drawCurves();
  drawSpread();
}

const states = [...Map.groupBy(devices, d => d.state)].map(([state, own]) => `${own.length} ${state}`).join(", ");
$("summary").textContent = `${devices.length} device(s) on ${new Set(devices.map(d => d.node)).size} node(s)${states && ": " + states}. As of ${when(data.made_at)} UTC.`;
for (const name of data.classes) add($("class"), "option", name);
$("class").selectedIndex = Math.max(data.classes.indexOf("dense_linear"), 0);
let typing;
$("filter").oninput = () => { clearTimeout(typing); typing = setTimeout(draw, 150); };
$("class").onchange = draw;
draw();
if (devices.length) select(byId.get(data.findings[0]?.device_id) ?? devices[0], false);
document.body.dataset.ready = "yes";

// Served live: load anew when the store changes, but not under the hands of someone who is filtering.
if (data.version) setInterval(async () => {
  const answer = await fetch("version").catch(() => null);
  if (answer?.ok && await answer.text() !== data.version && !$("filter").value) location.reload();
}, 10000);
