// The network: the newest reading of each direction between two nodes.

const LINK_NOTES = {local: "same machine", stalled: "the data did not arrive in time", unreachable: "no answer"};

function drawLinks({fleet, shown}) {
  const nodes = new Set(shown.map(d => d.node)), rows = fleet.links.filter(l => nodes.has(l.from_node) || nodes.has(l.to_node));
  $("links-section").hidden = !rows.length;
  const speeds = fleet.links.map(l => l.bytes_per_s).filter(Boolean), best = speeds.reduce((a, b) => Math.max(a, b), 0);
  const end = (title, nodeOf) => ({title, value: nodeOf, show: l => link({filter: nodeOf(l), device: ""}, "links-title", {}, nodeOf(l))});
  fill("links", speeds.length > 0 && note(`The slowest come first. The fleet's median is ${rate(median(speeds), "B/s")}.`), table({
    sort: "sort-links", rows, key: l => JSON.stringify([l.from_node, l.to_node]),
    columns: filledColumns([
      end("from", l => l.from_node), end("to", l => l.to_node),
      {title: "speed", class: "number", value: l => l.bytes_per_s, show: l => l.bytes_per_s && [rate(l.bytes_per_s, "B/s"), bar(l.bytes_per_s / best, "#7b8794")]},
      numberColumn("latency", l => l.latency_s, duration), {title: "note", value: l => LINK_NOTES[l.status]}, ageColumn(l => l.at),
    ], rows),
  }));
}
