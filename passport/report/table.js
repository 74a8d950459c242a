// Tables that sort and grow, and the cells that several of them share.

const FIRST_ROWS = 15;
const rowLimits = new Map();  // by table, once "Show more" was pressed

// A column has a `title` and a `value(row)` to sort by. It may have `show(row)`, `style(row)` and a `class`.
// `sort` is the name under which the address holds the table's order: a column's title, after a - if descending.
// `deviceOf` makes the whole row lead to a device.
function table({sort, columns, rows, key, deviceOf, selected}) {
  const order = chosen(sort).toLowerCase(), by = columns.find(({title}) => order.replace(/^-/, "") === title.toLowerCase());
  const sign = order.startsWith("-") ? -1 : 1, limit = rowLimits.get(sort) ?? FIRST_ROWS;
  if (by) {
    const compare = (x, y) => x == null || y == null ? (x == null) - (y == null) : sign * (typeof x === "string" ? inOrder(x, y) : x - y);
    rows = rows.toSorted((a, b) => compare(by.value(a), by.value(b)));
  }
  const heading = column => h(
    "th", {class: column.class, scope: "col", "data-key": column.title, "aria-sort": column === by && (sign > 0 ? "ascending" : "descending")},
    h("button", {onclick: () => choose({[sort]: column === by && sign > 0 ? `-${column.title}` : column.title})}, column.title),
  );
  const line = row => h(
    "tr", {"data-key": key(row), "aria-current": deviceOf != null && deviceOf(row) === selected && "true", onclick: deviceOf ? followRow : null},
    columns.map(column => h("td", {class: column.class, style: column.style?.(row), "data-title": column.title}, (column.show ?? column.value)(row))),
  );
  const showMore = () => {
    rowLimits.set(sort, limit * 4);
    redraw();
  };
  return [
    h("div", {class: "scrolls", "data-key": "table"}, h("table", {}, h("thead", {}, h("tr", {}, columns.map(heading))), h("tbody", {}, rows.slice(0, limit).map(line)))),
    rows.length > limit && h("button", {class: "more", onclick: showMore}, `Show more (${NUMBER.format(rows.length - limit)} left)`),
  ];
}

// Dragging over a row selects its text, and must not lead away.
function followRow(event) {
  if (!event.target.closest("a") && getSelection().isCollapsed) event.currentTarget.querySelector("a")?.click();
}

const STATE_MARKS = {healthy: "✓", suspect: "?", slowed: "▽", degraded: "▼", failing: "✕", quarantined: "✕", missing: "!"};
const stateBadge = state => h("span", {class: `state ${state}`}, `${STATE_MARKS[state] ?? ""} ${state}`.trim());
const probeBadge = device => device.failedProbe && device.usable && h("small", {class: "failed"}, "its newest probe failed");
const modelName = ({model, variant}) => h("span", {class: "model", title: variant}, h("i", {style: `background: ${colourOf(model)}`}), variant);
const deviceLink = device => link({device: device.id}, "device-title", {title: device.id, class: "device"}, device.label);
const timeAgo = second => second != null && h("time", {datetime: isoTime(second), title: when(second)}, ago(second));
const bar = (share, colour) => h("span", {class: "bar"}, h("i", {style: `width: ${(100 * share).toFixed(1)}%; background: ${colour}`}));

const deviceColumn = deviceOf => ({
  title: "device", class: "name", value: row => deviceOf(row).label, show: row => [deviceLink(deviceOf(row)), modelName(deviceOf(row))],
});
const stateColumn = {title: "state", value: d => severity(d.state), show: d => stateBadge(d.state)};
const ageColumn = timeOf => ({title: "measured", value: timeOf, show: row => timeAgo(timeOf(row))});
const numberColumn = (title, value, write) => ({title, class: "number", value, show: row => write(value(row))});
// Leaves out the columns in which no row has anything to tell.
const filledColumns = (columns, rows) => columns.filter(column => rows.some(row => (column.value(row) ?? "") !== ""));
