// A model's graph, to scroll, zoom, search and walk with the arrow keys.

import { badge, button, code, fill, html, note, row, svg } from "./dom.js";
import { drawNode, drawOutline, hueOf, partitionName, trace } from "./drawing.js";
import { form, matches, searchBox } from "./fields.js";
import { extents, plural } from "./format.js";
import { layOut, NODE_HEIGHT, NODE_WIDTH } from "./layout.js";
import { Viewer } from "./viewer.js";

const ZOOM = 1.4;

export function graphView(graph) {
  const { nodes, heads } = graph;
  const layout = layOut(nodes);
  const { slots, links } = layout;
  const boxes = nodes.map((node, i) => drawNode(node, slots[i], heads.includes(i)));
  const emphasis = svg("path", { class: "edges chosen" });
  const edges = svg("path", { class: "edges", d: trace(links) });
  const viewer = new Viewer(layout, [edges, emphasis, boxes], drawOutline(nodes, slots));
  const details = html("div", { class: "chosen-node", role: "status" });
  let chosen = 0;

  function choose(position) {
    boxes[chosen].tabIndex = -1;
    boxes[position].tabIndex = 0;
    chosen = position;
    const touching = links.filter(
      ({ from, to }) => from.source === position || to === slots[position],
    );
    emphasis.setAttribute("d", trace(touching));
    fill(details, describe(graph, position));
  }

  function visit(position) {
    choose(position);
    viewer.centre(slots[position].x, slots[position].y + NODE_HEIGHT / 2);
  }

  /** Goes to the next node that passes the test, and round to the first. */
  function seek(test) {
    const passing = [...nodes.keys()].filter((i) => test(nodes[i]));
    if (passing.length) visit(passing.find((i) => i > chosen) ?? passing[0]);
    else fill(details, note("No node matches."));
  }

  boxes.forEach((box, position) => {
    box.addEventListener("click", () => choose(position));
    box.addEventListener("keydown", (event) => {
      const next = neighbours(nodes, slots, position)[event.key];
      if (next === undefined) return;
      event.preventDefault();
      visit(next);
      boxes[next].focus({ preventScroll: true });
    });
  });

  const search = searchBox(`Find among ${plural(nodes.length, "node")}`);
  const tools = html(
    "div",
    { class: "row tools" },
    form(() => seek(({ name, op }) => matches(search.value, name, op)), search),
    button("−", () => viewer.zoom(viewer.scale / ZOOM), { "aria-label": "Zoom out" }),
    button("+", () => viewer.zoom(viewer.scale * ZOOM), { "aria-label": "Zoom in" }),
    button("Fit", () => viewer.fit()),
  );
  choose(0);
  return html("div", { class: "stack" }, tools, legend(graph, seek), viewer.element, details);
}

function neighbours(nodes, slots, position) {
  const beside = slots[position].layer.filter(({ width }) => width === NODE_WIDTH);
  const place = beside.indexOf(slots[position]);
  const user = nodes.findIndex(({ inputs }) => inputs.includes(position));
  return {
    ArrowUp: nodes[position].inputs[0],
    ArrowDown: user < 0 ? undefined : user,
    ArrowLeft: beside[place - 1]?.source,
    ArrowRight: beside[place + 1]?.source,
    Home: 0,
    End: nodes.length - 1,
  };
}

function legend({ nodes, partitions }, seek) {
  if (!partitions.length) return note("No partitions, as of its last call.");
  const entry = (partition, label) => {
    const inside = (node) => node.op && node.partition === partition;
    const count = nodes.filter(inside).length;
    const text = `${label} · ${plural(count, "node")}`;
    return count > 0 && button(text, () => seek(inside), { class: `key ${hueOf(partition)}` });
  };
  return html(
    "div",
    { class: "row legend", role: "group", "aria-label": "Partitions" },
    partitions.map(({ backend }, i) => entry(i, `${partitionName(i)} ${backend}`)),
    entry(null, "In no partition"),
  );
}

function describe({ nodes, partitions, heads }, position) {
  const { name, op, inputs, shapes, partition } = nodes[position];
  const sources = inputs.map((source) => nodes[source].name).join(", ");
  return [
    row(
      code(name),
      badge(op ?? "input"),
      partition != null && badge(`${partitionName(partition)} ${partitions[partition].backend}`),
      heads.includes(position) && badge("output"),
    ),
    note(`Shape ${shapes.map(extents).join(", ")}`, sources && ` · from ${sources}`),
  ];
}
