// The tokens, which last as long as the tab.

import { button, failure, html, note, row } from "./dom.js";
import { field, form, submit, textBox } from "./fields.js";

const KINDS = {
  token: ["Token", "This server needs a token."],
  admin: ["Admin token", "Loading and unloading libraries needs the admin token."],
};
const ONE_WORD = { pattern: " *[!-~]+ *", title: "One word of printable ASCII" };
const asking = new Map(); // so that calls which are refused together share one question

export const changes = new EventTarget();
export const held = (kind) => sessionStorage.getItem(`opserve-${kind}`);
export const holdsAny = () => Object.keys(KINDS).some(held);

function keep(kind, token) {
  if (token) sessionStorage.setItem(`opserve-${kind}`, token);
  else sessionStorage.removeItem(`opserve-${kind}`);
  changes.dispatchEvent(new Event("change"));
}

export function forget() {
  for (const kind of Object.keys(KINDS)) keep(kind, null);
}

/** Replaces a missing or refused token. Resolves to whether the user gave one. */
export function ask(kind) {
  if (!asking.has(kind)) {
    const answered = prompt(...KINDS[kind], Boolean(held(kind))).then((token) => {
      asking.delete(kind);
      keep(kind, token);
      return Boolean(token);
    });
    asking.set(kind, answered);
  }
  return asking.get(kind);
}

function prompt(label, reason, refused) {
  const box = textBox({ type: "password", required: true, ...ONE_WORD });
  const dialog = html(
    "dialog",
    { "aria-label": reason },
    form(
      () => dialog.close("given"),
      html("h2", {}, reason),
      refused && failure(new Error("The server did not accept that one.")),
      field(label, box),
      note("It is kept until you close this tab."),
      row(
        submit("Continue"),
        button("Cancel", () => dialog.close()),
      ),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue ? box.value.trim() : null);
    });
  });
}
