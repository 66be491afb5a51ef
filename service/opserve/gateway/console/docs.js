// The API's page: openapi.json, for reading.

import { get } from "./api.js";
import {
  badge,
  card,
  code,
  fill,
  html,
  note,
  paragraphs,
  present,
  prose,
  row,
  table,
} from "./dom.js";
import { matches, searchBox } from "./fields.js";

const BOUNDS = {
  minimum: "≥",
  exclusiveMinimum: ">",
  maximum: "≤",
  exclusiveMaximum: "<",
  minLength: "length ≥",
  maxLength: "length ≤",
  minItems: "items ≥",
  maxItems: "items ≤",
  pattern: "matches",
  default: "default",
};

const nameOf = (reference) => reference.split("/").at(-1);
const joined = (parts, separator) => parts.map((part, i) => [i > 0 && separator, part]);
const heading = (text) => html("h3", {}, text);
const alternatives = (schema) => schema.anyOf ?? schema.oneOf;

function typeOf(schema) {
  if (schema.$ref) return html("a", { href: `#type-${nameOf(schema.$ref)}` }, nameOf(schema.$ref));
  if (alternatives(schema)) return joined(alternatives(schema).map(typeOf), " | ");
  if (schema.const !== undefined) return JSON.stringify(schema.const);
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  if (schema.prefixItems) return ["[", joined(schema.prefixItems.map(typeOf), ", "), "]"];
  if (schema.type === "array") return ["[", typeOf(schema.items ?? {}), ", …]"];
  const values = schema.additionalProperties;
  return values ? ["{name: ", typeOf(values), "}"] : (schema.type ?? "any");
}

function remarks(schema) {
  const forms = [schema, ...(alternatives(schema) ?? [])];
  const description = forms.find((form) => form.description)?.description ?? "";
  const bounds = forms.flatMap((form) =>
    Object.keys(BOUNDS)
      .filter((key) => key in form)
      .map((key) => `${BOUNDS[key]} ${JSON.stringify(form[key])}`),
  );
  return [prose(description), bounds.length > 0 && note(bounds.join(", "))];
}

const fieldTable = (fields) =>
  table(
    ["Name", "Type", "Meaning"],
    fields.map(({ name, schema, required, place }) => [
      [code(name), place && note(place), required && note("required")],
      code(typeOf(schema)),
      remarks(schema),
    ]),
  );

function schemaView(schema) {
  if (!schema.properties) return html("p", {}, code(typeOf(schema)));
  const fields = Object.entries(schema.properties).map(([name, field]) => ({
    name,
    schema: field,
    required: schema.required?.includes(name),
  }));
  return fieldTable(fields);
}

function bodyView({ content = {} }, types) {
  return Object.entries(content).map(([mediaType, { schema = {} }]) => [
    mediaType !== "application/json" && note(mediaType),
    schemaView(schema.$ref ? types[nameOf(schema.$ref)] : schema),
  ]);
}

/** An entry that is drawn when it is first opened. */
function entry(id, summary, draw) {
  const body = html("div", { class: "stack" });
  const ontoggle = () => body.firstChild ?? fill(body, draw());
  return html("details", { id, class: "entry", ontoggle }, html("summary", {}, summary), body);
}

function routeEntry({ method, path, operationId, summary, description, ...route }, types) {
  const { parameters = [], requestBody, responses } = route;
  const breakable = path.split(/(?=\/)/).map((step) => [html("wbr"), step]);
  const title = [badge(method.toUpperCase(), method), code(breakable), html("small", {}, summary)];
  return entry(`route-${operationId}`, title, () => [
    paragraphs(description),
    requestBody && [
      heading("Body"),
      paragraphs(requestBody.description),
      bodyView(requestBody, types),
    ],
    parameters.length > 0 && [
      heading("Parameters"),
      fieldTable(
        parameters.map((parameter) => ({ ...parameter, place: `in the ${parameter.in}` })),
      ),
    ],
    Object.entries(responses).map(([status, reply]) => [
      heading(status === "default" ? reply.description : `${status} · ${reply.description}`),
      bodyView(reply, types),
    ]),
  ]);
}

function page({ info, paths, components }) {
  const types = components.schemas;
  const entries = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, route]) => ({
      group: route.tags?.[0] ?? "other",
      words: [method, path, route.summary, route.description],
      element: routeEntry({ method, path, ...route }, types),
    })),
  );
  for (const [name, schema] of Object.entries(types)) {
    const draw = () => [paragraphs(schema.description), schemaView(schema)];
    entries.push({ group: "types", words: name, element: entry(`type-${name}`, code(name), draw) });
  }

  const groups = html("div", { class: "stack" });
  const search = searchBox("Search routes and types", filter);
  function filter() {
    const found = entries.filter(({ group, words }) => matches(search.value, group, words));
    const cards = [...new Set(found.map(({ group }) => group))].map((name) =>
      card(
        name,
        html(
          "div",
          {},
          found.filter(({ group }) => group === name).map((e) => e.element),
        ),
      ),
    );
    fill(groups, cards.length ? cards : note("Nothing matches."));
  }
  function follow() {
    const target = entries.find(({ element }) => `#${element.id}` === location.hash)?.element;
    if (!target) return;
    search.value = "";
    filter();
    target.open = true;
    target.firstChild.focus();
    target.dispatchEvent(new Event("toggle")); // now, or the page may be too short to scroll
    target.scrollIntoView();
  }

  filter();
  addEventListener("hashchange", follow);
  const source = html("a", { href: "openapi.json" }, "openapi.json");
  const title = row(html("h1", {}, "API"), badge(`version ${info.version}`), source);
  requestAnimationFrame(follow);
  return html("div", { class: "stack" }, title, paragraphs(info.description), search, groups);
}

present(document.querySelector("main"), async () => page(await get("openapi.json")));
