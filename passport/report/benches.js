// The user's own functions, as `passport bench` timed them. A benched device need never have been swept.

const BENCH_NOTES = {differs: "its result differs from the others'", timeout: "timed out"};
const SLOWED = 1.5;  // as for the finding `bench`

function drawBenches({fleet, ids, bench, device: selected}) {
  $("benches-section").hidden = !bench;
  if (!bench) return;
  // Unlike arguments can read the same, as two arrays of one shape do.
  const titleOf = b => `${b.function}(${b.arguments ?? ""})${b.threads > 1 ? `, ${b.threads} threads` : ""}${b.code ? `, code ${b.code}` : ""}`;
  const firsts = [...fleet.byBench.values()].map(([first]) => first), alike = Map.groupBy(firsts, titleOf);
  fillChoice("bench", firsts.map(b => (
    [b.bench, titleOf(b) + (alike.get(titleOf(b)).length > 1 ? `, arguments ${b.hash}, ${when(b.at)}` : "")]
  )), bench);
  const all = fleet.byBench.get(bench), filter = chosen("filter").trim();
  const unswept = all.filter(b => !fleet.byId.has(b.device_id)).map(b => (
    {id: b.device_id, names: [b.device_id, b.node, b.device_kind, b.device_model].map(name => name.toLowerCase())}
  ));
  const names = new Set([...fleet.names, ...unswept.flatMap(d => d.names)]), alsoShown = new Set(filtered({devices: unswept, names}, filter).map(d => d.id));
  const rows = all.filter(b => ids.has(b.device_id) || alsoShown.has(b.device_id));
  const timeOf = b => b.round_trip_s ?? b.latency_s, share = b => b.status === "ok" ? timeOf(all[0]) / timeOf(b) : null;
  const remark = b => [
    b.status !== "ok" && [BENCH_NOTES[b.status] ?? b.status, b.reason].filter(Boolean).join(": "), b.shared && DOUBTS.shared,
    b.slowdown >= SLOWED && `${figure(b.slowdown)}× slower than its best bench`,
  ].filter(Boolean).join("; ");
  const name = b => fleet.byId.has(b.device_id) ? deviceLink(fleet.byId.get(b.device_id)) : h("strong", {title: b.device_id}, `${b.node} · ${b.device_kind.toUpperCase()}`);
  fill("benches", !rows.length ? note("No device that ran it fits the filter.") : table({
    sort: "sort-benches", rows, key: b => b.device_id, deviceOf: b => fleet.byId.get(b.device_id) ?? null, selected,
    columns: filledColumns([
      {title: "device", class: "name", value: b => b.node, show: b => [name(b), modelName({model: b.device_model, variant: b.device_model})]},
      {title: "instance type", value: b => b.instance_type}, numberColumn("time", timeOf, duration),
      numberColumn("without copies", b => b.device_kind === "gpu" ? b.latency_s : null, duration),
      {title: "of the fastest", class: "number", value: share, show: b => share(b) && [percent(share(b)), bar(share(b), colourOf(b.device_model))]},
      {title: "note", class: "remark", value: remark}, ageColumn(b => b.at),
    ], rows),
  }));
}
