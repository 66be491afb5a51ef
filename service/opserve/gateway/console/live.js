// Parts of the page that follow the server.

import { failure, fill, html } from "./dom.js";

const PERIOD_MS = 2000;

/** An element that shows `draw(await load())`, again and again until `signal` aborts. */
export async function live(signal, load, draw) {
  const [trouble, content] = [html("div"), html("div")];
  let data = await load();

  function redraw() {
    const fresh = html("div", { class: "stack" }, draw(data));
    // Leave the user's selection and focus alone where nothing changed.
    if (!fresh.isEqualNode(content.firstChild)) fill(content, fresh);
  }

  async function follow() {
    if (signal.aborted) return;
    try {
      if (!document.hidden) data = await load();
      fill(trouble);
      redraw();
    } catch (error) {
      if (!trouble.firstChild) fill(trouble, failure(error));
      if (error.status === 401) return; // the user declined to give a token
    }
    setTimeout(follow, PERIOD_MS);
  }

  redraw();
  setTimeout(follow, PERIOD_MS);
  return { element: html("div", { class: "stack" }, trouble, content), redraw };
}
