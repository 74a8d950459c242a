// Puts the page together. Whatever changes, the data or the address, all of it is drawn again from those two.

const TYPING_MS = 150, AGES_MS = 60000;
const embedded = JSON.parse($("data").textContent);
let fleet = embedded.tables && readFleet(embedded), view;
let typing;  // the timer of a filter that is not in the address yet
let typedAddress;  // the address that typing last led to

function draw() {
  view = fleet && viewOf(fleet);
  if (!typing && $("filter").value !== chosen("filter")) $("filter").value = chosen("filter");
  drawStatus(view, connection);
  $("empty").hidden = !fleet || fleet.devices.length > 0;
  $("fleet").hidden = $("controls").hidden = !fleet?.devices.length;
  if (view) drawBenches(view);
  if (!fleet?.devices.length) return;
  fillChoice("class", fleet.classes.map(({name}) => [name, name]), view.kernelClass?.name);
  $("fastest-section").hidden = $("class-sections").hidden = $("class-label").hidden = !view.kernelClass;
  // The spread comes before the sizes, whose chart is wider if there is no spread.
  const byClass = view.kernelClass ? [drawFastest, drawSpread, drawSizes] : [];
  for (const drawPart of [drawAttention, drawModels, drawDevices, ...byClass, drawDevice, drawSoaks, drawLinks]) drawPart(view);
}

// What was shown by default stays, even if the new data has another default.
function update(data) {
  const choicesOf = view => ({device: view?.device?.id, class: view?.kernelClass?.name, bench: view?.bench});
  fleet = readFleet(data);
  const next = choicesOf(viewOf(fleet));
  choose(Object.fromEntries(Object.entries(choicesOf(view)).filter(([name, value]) => value && value !== next[name])), {replace: true});
}

// A link to a device opens at that device. After a reload or Back, the browser restores the scroll position itself.
function arrive() {
  draw();
  if (!history.state?.visited && view?.device && chosen("device")) goTo("device-title");
  history.replaceState({visited: true}, "");
}

function applyFilter() {
  typing = null;
  const filter = $("filter").value, shown = filtered(fleet, filter);
  const stays = !shown.length || shown.some(d => d.id === view.device?.id);
  // One step of Back undoes a whole word, not its last letter.
  choose({filter, device: stays ? chosen("device") : ""}, {replace: typedAddress === location.hash});
  typedAddress = location.hash;
}

const connection = "version" in embedded ? follow(embedded, update, () => drawStatus(view, connection)) : null;
$("filter").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(applyFilter, TYPING_MS);
};
$("filter").onblur = () => { typedAddress = null; };
$("class").onchange = () => choose({class: $("class").value});
$("bench").onchange = () => choose({bench: $("bench").value});
addEventListener("redraw", draw);
addEventListener("popstate", () => {
  clearTimeout(typing);
  typing = typedAddress = null;
  arrive();
});
addEventListener("DOMContentLoaded", () => {  // Plotly is there now
  draw();
  document.body.dataset.ready = "yes";
});
// A chart's width also changes when its neighbour comes or goes.
const resizing = new ResizeObserver(entries => entries.forEach(({target}) => target.data && target.offsetWidth && Plotly.Plots.resize(target)));
document.querySelectorAll(".chart").forEach(chart => resizing.observe(chart));
setInterval(draw, AGES_MS);
arrive();
