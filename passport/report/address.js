// What the reader has chosen lives in the address, after the #, and nowhere else.
// So reloading, Back and a sent link all give the same view, from a file as from a server.

const chosen = name => new URLSearchParams(location.hash.slice(1)).get(name) ?? "";

// An empty value removes its name.
function addressWith(changes) {
  const choices = new URLSearchParams(location.hash.slice(1));
  for (const [name, value] of Object.entries(changes)) {
    if (value) choices.set(name, value);
    else choices.delete(name);
  }
  return `#${choices}`;
}

const redraw = () => dispatchEvent(new Event("redraw"));

// With `replace`, Back skips the present view.
function choose(changes, {replace = false} = {}) {
  const address = addressWith(changes);
  if (address !== (location.hash || "#")) history[replace ? "replaceState" : "pushState"]({visited: true}, "", address);
  redraw();
}

// A real link, so that it can be copied or opened in a new tab. `target` is the id of the heading that it leads to.
function link(changes, target, attributes, ...children) {
  const onclick = event => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    choose(changes);
    if (target) goTo(target);
  };
  return h("a", {href: addressWith(changes), onclick, ...attributes}, children);
}

function goTo(heading) {
  $(heading).closest("section").scrollIntoView();
  $(heading).focus({preventScroll: true});
}
