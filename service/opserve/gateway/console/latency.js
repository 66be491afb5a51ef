// Plots of how long calls wait and run.

import { get } from "./api.js";
import { badge, html, note, row, svg, table } from "./dom.js";
import { matches, searchBox } from "./fields.js";
import { duration, plural } from "./format.js";
import { live } from "./live.js";
import { readLatencies } from "./metrics.js";

const MOST_PLOTS = 24;
const KINDS = { compute: "Running", queue: "Waiting" };
const [WIDTH, HEIGHT, LEFT, TOP, BASE] = [340, 132, 34, 8, 112];

export async function latencyView(signal) {
  const search = searchBox("Filter by name", () => plots.redraw());
  const load = async () => readLatencies(await get("metrics"));
  const plots = await live(signal, load, (series) => draw(series, search.value));
  const title = html("div", { class: "row spread" }, html("h1", {}, "Latency"), search);
  const about = note(
    "How long calls have waited for a worker and run in it, since the server started.",
  );
  return { element: html("div", { class: "stack" }, title, about, plots.element) };
}

function draw(series, query) {
  const found = series.filter(({ op, route }) => matches(query, op, route));
  if (!found.length) return note(series.length ? "Nothing matches." : "No call has run yet.");
  return [
    html("div", { class: "plots" }, found.slice(0, MOST_PLOTS).map(plotCard)),
    found.length > MOST_PLOTS && note(`These are the busiest ${MOST_PLOTS} of ${found.length}.`),
  ];
}

function plotCard(series) {
  const { op, route, compute } = series;
  const rows = Object.entries(KINDS).map(([kind, label]) => {
    const histogram = series[kind];
    const quantiles = [0.5, 0.99].map((q) => range(histogram.buckets, histogram.locate(q)));
    const key = html("span", { class: `key ${kind}` }, label);
    return [key, duration(histogram.sum / histogram.count), ...quantiles];
  });
  return html(
    "section",
    { class: "card", "aria-label": `${op} ${route}` },
    row(
      html("h2", { title: op }, op || route),
      op && badge(route),
      note(plural(compute.count, "call")),
    ),
    plot(series),
    table(["Time", "Mean", "Median", "99%"], rows),
  );
}

function range(buckets, position) {
  const { bound } = buckets[position];
  return bound < Infinity ? `≤ ${duration(bound)}` : `> ${duration(buckets[position - 1].bound)}`;
}

function plot(series) {
  const { buckets } = series.compute;
  const step = (WIDTH - LEFT) / buckets.length;
  const counts = Object.keys(KINDS).flatMap((kind) => series[kind].buckets.map((b) => b.count));
  const peak = Math.max(...counts);

  const bars = Object.entries(KINDS).map(([kind, label], side) =>
    series[kind].buckets.map(({ count }, i) => {
      const height = Math.max(1.5, (count / peak) * (BASE - TOP));
      const width = step / 2 - 2;
      const box = { x: LEFT + i * step + 2 + side * width, y: BASE - height, width, height };
      const title = svg("title", {}, `${label} ${range(buckets, i)}: ${plural(count, "call")}`);
      return count > 0 && svg("rect", { class: kind, rx: 1.5, ...box }, title);
    }),
  );
  const bounds = buckets.slice(0, -1).map(({ bound }, i) => {
    const x = LEFT + (i + 1) * step;
    return (
      i % 2 === 0 && [
        svg("line", { x1: x, x2: x, y1: TOP, y2: BASE + 3 }),
        svg("text", { x, y: HEIGHT - 4, "text-anchor": "middle" }, duration(bound)),
      ]
    );
  });
  const levels = [
    [0, BASE],
    [peak, TOP],
  ].map(([count, y]) => [
    svg("line", { x1: LEFT, x2: WIDTH, y1: y, y2: y }),
    svg(
      "text",
      { x: LEFT - 5, y: y + 3, "text-anchor": "end" },
      count.toLocaleString("en", { notation: "compact" }),
    ),
  ]);
  const frame = {
    viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
    role: "img",
    "aria-label": "Calls by duration",
  };
  return svg("svg", { class: "plot", ...frame }, bounds, levels, bars);
}
