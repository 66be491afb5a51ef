// Building the page. A string only ever becomes a text node or an attribute's value.

function build(element, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.replace(/^on/, ""), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  return fill(element, children);
}

export const html = (tag, ...rest) => build(document.createElement(tag), ...rest);

export const svg = (tag, ...rest) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

/** Replaces the children. Lists are flattened, and null, false and "" are left out. */
export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

export const code = (text) => html("code", {}, text);
export const note = (...text) => html("p", { class: "note" }, text);
export const badge = (text, tone = "") => html("span", { class: `badge ${tone}` }, text);
export const row = (...children) => html("div", { class: "row" }, children);

/** A bar that is filled to `share`, for beside the number that it shows. */
export function bar(share) {
  const element = html("span", { class: "bar" });
  element.style.setProperty("--share", `${share * 100}%`);
  return element;
}

export const button = (text, onclick, attributes) =>
  html("button", { type: "button", onclick, ...attributes }, text);

export const card = (title, ...children) =>
  html("section", { class: "card", "aria-label": title }, html("h2", {}, title), children);

export const disclosure = (summary, ...children) =>
  html("details", {}, html("summary", {}, summary), children);

/** Text in which `backticks` mark code. */
export const prose = (text) =>
  text.split(/`([^`]+)`/).map((part, i) => (i % 2 ? code(part) : part));

export const paragraphs = (text = "") =>
  text.split(/\n\s*\n/).map((part) => part.trim() && html("p", {}, prose(part)));

export function table(headings, rows) {
  const head = html(
    "tr",
    {},
    headings.map((text) => html("th", { scope: "col" }, text)),
  );
  const body = rows.map((cells) =>
    html(
      "tr",
      {},
      cells.map((cell) => html("td", {}, cell)),
    ),
  );
  const whole = html("table", {}, html("thead", {}, head), html("tbody", {}, body));
  return html("div", { class: "scrolls" }, whole);
}

export const facts = (pairs) =>
  html(
    "dl",
    {},
    pairs.map(([term, value]) => html("div", {}, html("dt", {}, term), html("dd", {}, value))),
  );

export function failure(error) {
  const details = error.status && `${error.status} ${error.code} · request ${error.requestId}`;
  const text = html("p", {}, error.message);
  return html("div", { class: "failure", role: "alert" }, text, details && note(details));
}

/** Marks the one link in `list` that leads to `hash`. */
export function markCurrent(list, hash) {
  for (const link of list.querySelectorAll("a")) {
    link.ariaCurrent = link.getAttribute("href") === hash ? "page" : null;
  }
}

const latest = new WeakMap();

/** Shows in `place` what `make` gives, or its failure, unless a later call has taken over. */
export async function present(place, make) {
  const turn = Symbol();
  latest.set(place, turn);
  place.ariaBusy = "true";
  const content = await Promise.resolve().then(make).catch(failure);
  if (latest.get(place) !== turn) return;
  place.ariaBusy = null;
  fill(place, content);
}
