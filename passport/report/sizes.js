// Latency against size, and the size from which a GPU wins. The winners are rows of `fastest_by_size`.

// `column` names the winner: by latency, or with copies. Nothing is interpolated between measured sizes.
function gpuLead(fleet, kernelClass, winners, column) {
  const isGpu = winner => fleet.byId.get(winner[column])?.kind === "gpu", lastLoss = winners.findLastIndex(w => !isGpu(w));
  const from = winners[lastLoss + 1]?.size, alsoAt = winners.slice(0, lastLoss + 1).filter(isGpu).map(w => sizeIn(kernelClass, w.size)).join(", ");
  if (!from) return {text: alsoAt ? `only at ${alsoAt}` : "at no measured size"};
  return {from, text: `from ${sizeIn(kernelClass, from)}${lastLoss < 0 ? ", the smallest size measured" : alsoAt && `, and also at ${alsoAt}`}`};
}

function drawSizes({fleet, shown, kernelClass}) {
  const [points, winners] = [fleet.curves, fleet.winners].map(rows => rows.filter(row => row.kernel_class === kernelClass.name));
  const sizesOf = kind => new Set(points.filter(p => p.device_kind === kind).map(p => p.size)), cpu = sizesOf("cpu"), gpu = sizesOf("gpu");
  const leads = cpu.size && gpu.size ? ["device_id", "round_trip_device_id"].map(column => gpuLead(fleet, kernelClass, winners, column)) : [];
  const unmeasured = (name, sizes) => {
    const lacking = winners.filter(w => !sizes.has(w.size)).map(w => bareSize(w.size));
    return lacking.length > 0 && ` No ${name} was measured at ${lacking.join(", ")}.`;
  };
  fill("sizes-title", `Latency against size: ${kernelClass.name}`);
  fill("overtakes", leads.length > 0 && [
    `In the whole fleet, a GPU is fastest ${leads[0].text}. With copies from and to the host, it is fastest ${leads[1].text}.`,
    unmeasured("CPU", cpu), unmeasured("GPU", gpu),
  ], !points.length && "No usable device has a float32 result in this class.");

  const variants = new Set(shown.map(d => d.variant));
  const lines = [...Map.groupBy(points, p => variantOf(p.device_model, p.cores))].filter(([variant]) => variants.has(variant));
  const traces = lines.flatMap(([variant, own], i) => {
    const color = colourOf(own[0].device_model), trace = (column, dash, suffix) => ({
      name: plotText(variant + suffix), x: own.map(p => p.size), y: own.map(p => p[column]), mode: "lines+markers",
      text: own.map(p => `${plotText(variant + suffix)}<br>${plotText(sizeIn(kernelClass, p.size))}: ${duration(p[column])}`),
      line: {color, dash, width: 2}, marker: {color, symbol: SYMBOLS[i % SYMBOLS.length][0], size: 8},
    });
    return [trace("latency_s", "solid", ""), ...own[0].device_kind === "gpu" ? [trace("round_trip_s", "dot", ", with copies")] : []];
  });
  const marks = leads.map(({from}, i) => [from, i ? "with copies" : "GPU ahead"]).filter(([from]) => from), sizes = winners.map(w => w.size);
  plot("curves", kernelClass.name, traces, traces.length ? {
    xaxis: {type: "log", tickvals: sizes, ticktext: sizes.map(bareSize), title: {text: plotText(kernelClass.size_unit || "size")}},
    yaxis: durationAxis(traces.flatMap(trace => trace.y).filter(Boolean)),
    shapes: marks.map(([size]) => uprightLine(size)),
    annotations: marks.map(([size, text], row) => lineLabel(Math.log10(size), row, text, size === sizes[0] ? "left" : "right")),
  } : {});
  fill("curves-legend", legend(lines.map(([variant, own], i) => [colourOf(own[0].device_model), variant, SYMBOLS[i % SYMBOLS.length][1]])), lines.length > 0 && note(
    "Each line is the best usable device of its model, in float32.", traces.length > lines.length && " A dotted line includes the copies.",
  ));
}
