// What all charts share. Plotly loads after the tables are drawn, so charts wait for it.

// Plotly's name, and the sign for the legend.
const SYMBOLS = [["circle", "●"], ["square", "■"], ["diamond", "◆"], ["triangle-up", "▲"], ["star", "★"], ["triangle-down", "▼"]];
const AXIS = {gridcolor: "#e8ebef", linecolor: "#c9ced6", zeroline: false, automargin: true};
const plotted = new Map();  // by chart: what it shows, as JSON

// Plotly reads some tags in its texts, and %{...} in its templates.
const plotText = text => String(text).replace(/[&<>%]/g, sign => `&#${sign.charCodeAt(0)};`);
const HOVER_TEXT = {hoverinfo: "text", hoverlabel: {bgcolor: "#ffffff", font: {color: "#1b1f24"}}};

// Without traces the chart is hidden, as Plotly would invent axes. A zoom lasts while the `subject` is the same.
// A point whose `customdata` is a device's id leads to that device.
function plot(id, subject, traces, {xaxis, yaxis, height = 300, ...layout} = {}) {
  const chart = $(id);
  chart.hidden = !traces.length;
  chart.style.height = `${height}px`;
  if (!window.Plotly) return;
  const content = JSON.stringify([traces, layout, subject, xaxis]);
  if (plotted.get(id) === content) return;
  plotted.set(id, content);
  if (!traces.length) return Plotly.purge(chart);
  Plotly.react(chart, traces.map(trace => ({...HOVER_TEXT, ...trace})), {
    margin: {l: 10, r: 16, t: 10, b: 10}, font: {family: "system-ui, sans-serif", color: "#3d4652"}, showlegend: false,
    hovermode: "closest", uirevision: subject,
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",  // a finger must be able to scroll past
    xaxis: {...AXIS, ...xaxis}, yaxis: {...AXIS, ...yaxis}, ...layout,
  }, {responsive: true, displayModeBar: false});
  chart.removeAllListeners("plotly_click");
  chart.on("plotly_click", ({points: [{customdata}]}) => {
    if (!customdata) return;
    choose({device: customdata});
    goTo("device-title");
  });
}

// In HTML, since Plotly's own legend covers the chart on a narrow screen. `entries` are [colour, text, sign].
const legend = entries => h("p", {class: "legend"}, entries.map(([colour, text, sign = "●"]) => (
  h("span", {class: "model"}, h("span", {style: `color: ${colour}`}, sign), " ", text)
)));

const uprightLine = x => ({type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: {dash: "dash", width: 1, color: "#5b6573"}});
const lineLabel = (x, row, text, xanchor) => (
  {x, yref: "paper", y: 1 - 0.08 * row, yanchor: "top", text: plotText(text), showarrow: false, xanchor, borderpad: 3, bgcolor: "rgba(255,255,255,0.8)"}
);

// A logarithmic axis of times, with a tick at each power of ten.
function durationAxis(values) {
  const low = Math.floor(Math.log10(Math.min(...values))), high = Math.max(Math.ceil(Math.log10(Math.max(...values))), low + 1);
  const tickvals = Array.from({length: high - low + 1}, (_, i) => 10 ** (low + i));
  return {type: "log", range: [low - 0.1, high + 0.1], tickvals, ticktext: tickvals.map(duration)};
}
