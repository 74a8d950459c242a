// Speeds on each class's reference problem: the fastest device, each model, and each device.

const DOUBTS = {tie: "tied with another device", shared: "shared with another process", unsteady: "unsteady", old: "over a week old"};
const doubtText = doubt => doubt?.split(", ").map(word => DOUBTS[word] ?? word).join("; ");

function drawFastest({fleet, kernelClass: current}) {
  const cards = fleet.classes.map(kernelClass => {
    const best = fleet.winners.find(w => w.kernel_class === kernelClass.name && w.size === kernelClass.reference_size);
    const device = fleet.byId.get(best?.device_id);
    return h(
      "li", {"data-key": kernelClass.name, "aria-current": kernelClass === current && "true"},
      h("div", {}, link({class: kernelClass.name}, "sizes-title", {class: "class"}, kernelClass.name), " ", h("small", {}, sizeIn(kernelClass, kernelClass.reference_size))),
      best ? [
        h("div", {}, h("strong", {}, rate(best.throughput, kernelClass.unit)), " ", h("small", {}, duration(best.latency_s))),
        deviceLink(device), modelName(device), best.doubt && h("small", {class: "doubt"}, doubtText(best.doubt)), probeBadge(device),
      ] : note("No usable device has a result at this size."),
    );
  });
  fill("fastest", cards);
}

// A column for each class. Its shade is the share of the best speed, on a logarithmic scale.
function speedColumns(fleet, scoreOf) {
  const least = fleet.devices.reduce((low, d) => Math.min(low, ...d.scores.map(score => score?.share ?? 1)), 0.25);
  const compared = fleet.devices.length > 1;
  return fleet.classes.filter(({index}) => fleet.devices.some(d => d.scores[index])).map(kernelClass => ({
    title: kernelClass.name, class: "number heat",
    value: row => scoreOf(row, kernelClass) && 1 / scoreOf(row, kernelClass).latency_s,
    style: row => {
      const share = scoreOf(row, kernelClass)?.share;
      return compared && share ? `background: rgb(36 110 185 / ${(0.03 + 0.4 * (1 - Math.log(share) / Math.log(least))).toFixed(2)})` : null;
    },
    show: row => {
      const score = scoreOf(row, kernelClass);
      return score && [
        h("span", {title: doubtText(score.doubt)}, rateOf(kernelClass, score.latency_s), score.doubt && "?"),
        h("small", {}, !score.share ? "not ranked" : compared ? percent(score.share) : duration(score.latency_s)),
      ];
    },
  }));
}

function drawDevices({fleet, shown, device: selected}) {
  fill("devices", !shown.length ? note("No device fits the filter.") : table({
    sort: "sort", rows: shown, key: d => d.id, deviceOf: d => d, selected,
    columns: [deviceColumn(d => d), {...stateColumn, show: d => [stateBadge(d.state), h("small", {}, timeAgo(d.seen)), probeBadge(d)]}, ...speedColumns(fleet, (d, {index}) => d.scores[index])],
  }));
}

// The overview of a fleet whose devices do not fit in one table.
function drawModels({fleet, shown}) {
  $("models-section").hidden = shown.length <= FIRST_ROWS;
  const rows = [...Map.groupBy(shown.filter(d => d.usable), d => d.variant).values()].map(own => ({
    ...own[0], devices: own.length,
    scores: fleet.classes.map(({index}) => {
      const scores = own.map(d => d.scores[index]).filter(score => score?.share);
      return scores.length ? {latency_s: median(scores.map(s => s.latency_s)), share: median(scores.map(s => s.share))} : null;
    }),
  })).sort((a, b) => inOrder(a.variant, b.variant));
  fill("models", table({
    sort: "sort-models", rows, key: row => row.variant,
    columns: [
      {title: "model", class: "name", value: row => row.variant, show: row => link({filter: row.model, device: ""}, "devices-title", {}, modelName(row))},
      numberColumn("devices", row => row.devices, NUMBER.format), ...speedColumns(fleet, (row, {index}) => row.scores[index]),
    ],
  }));
}

function drawSpread({fleet, ids, kernelClass}) {
  const latency = d => d.scores[kernelClass.index].latency_s;
  const groups = [...Map.groupBy(fleet.devices.filter(d => d.scores[kernelClass.index]), d => d.variant).values()]
    .filter(all => all.length > 1 && all.some(d => ids.has(d.id))).sort(([a], [b]) => inOrder(a.variant, b.variant));
  const traces = groups.map((all, row) => {
    const usual = 1 / median(all.map(d => 1 / latency(d))), own = all.filter(d => ids.has(d.id)), color = colourOf(all[0].model);
    return {
      type: "box", y0: row, name: plotText(all[0].variant), orientation: "h", width: 0.4, x: own.map(d => usual / latency(d)), customdata: own.map(d => d.id),
      text: own.map(d => plotText(`${d.label}: ${rateOf(kernelClass, latency(d))}`)), hoveron: "points",
      boxpoints: own.length > 50 ? "outliers" : "all", pointpos: 0, marker: {color, size: 7}, line: {color, width: 1},
    };
  });
  const speeds = traces.flatMap(trace => trace.x);
  $("spread-section").hidden = !traces.length;
  plot("spread", kernelClass.name, traces, {
    height: Math.max(300, 46 * traces.length + 60),
    xaxis: {
      title: {text: "speed, as a share of the model's median"}, tickformat: ".0%",
      range: [speeds.reduce((a, b) => Math.min(a, b), 0.95) - 0.03, speeds.reduce((a, b) => Math.max(a, b), 1.05) + 0.03],
    },
    yaxis: {visible: false, range: [traces.length - 0.5, -0.7]},
    annotations: traces.map(({name, x}, row) => ({xref: "paper", x: 0, xanchor: "left", y: row - 0.2, yanchor: "bottom", text: `${name} (${x.length})`, showarrow: false})),
  });
}
