// The loaded libraries, and loading and unloading them.

import { get, path, request } from "./api.js";
import { button, card, code, fill, html, note, present, table } from "./dom.js";
import { field, form, submit, textBox } from "./fields.js";
import { plural } from "./format.js";

const MOST_NAMED = 6;

export async function librariesCard() {
  const [list, outcome] = [html("div"), html("div", { role: "status" })];
  const file = textBox({ required: true, placeholder: "matmul.py" });

  async function refresh() {
    const { libraries } = await get("v1/libraries");
    const headings = ["Name", "Operators", "Partitioners", "Passes", "Digest", "Action"];
    const warnings = libraries.map(({ name, warnings }) =>
      warnings.map((text) => html("p", { class: "warning" }, `${name}: ${text}`)),
    );
    fill(
      list,
      table(
        headings,
        libraries.map((library) => cells(library, unload)),
      ),
      warnings,
    );
  }

  const load = () =>
    present(outcome, async () => {
      const body = { path: file.value };
      const { name, ops } = await request("POST", "v1/libraries", body, { admin: true });
      await refresh();
      return note(`Loaded ${name}, with ${plural(ops.length, "operator")}.`);
    });

  const unload = (name) =>
    present(outcome, async () => {
      await request("DELETE", path`v1/libraries/${name}`, undefined, { admin: true });
      await refresh();
      file.focus(); // the button that had the focus has gone
      return note(`Unloaded ${name}.`);
    });

  await refresh();
  const controls = [field("File", file, "in a library folder"), submit("Load")];
  return card("Libraries", list, form(load, html("div", { class: "row ends" }, controls)), outcome);
}

function cells({ name, ops, partitioners, passes, digest }, unload) {
  const links =
    ops.length > MOST_NAMED
      ? html("a", { href: "#/operators" }, plural(ops.length, "operator"))
      : ops.map((op, i) => [i > 0 && ", ", html("a", { href: path`#/operators/${op}` }, op)]);
  return [
    html("strong", {}, name),
    ops.length ? links : "–",
    partitioners.join(", ") || "–",
    passes.join(", ") || "–",
    code(digest.slice(0, 12)),
    name !== "standard" && button("Unload", () => unload(name), { "aria-label": `Unload ${name}` }),
  ];
}
