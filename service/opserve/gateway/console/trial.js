// The form that tries an operator.

import { path, request } from "./api.js";
import { button, card, disclosure, failure, fill, html, present, row } from "./dom.js";
import { choicesOf, exampleAttribute, exampleInputs, plainInputs } from "./examples.js";
import { choice, field, form, grid, submit, textArea, textBox } from "./fields.js";
import { parse, parseField, spell } from "./json.js";
import { outcome, specsView, tensorView } from "./results.js";
import { Ones, specOf } from "./tensors.js";

export async function trialForm(op) {
  const [attributes, inputs, options] = [attributeFields(op), inputFields(), optionFields()];
  const result = html("div");
  const suggest = async () => inputs.show(await exampleInputs(op, attributes.read()));

  const run = (method) =>
    present(result, async () => {
      const attrs = attributes.read();
      const given = { ...options.read(), attrs: Object.keys(attrs).length ? attrs : undefined };
      const call = (method, body) => ({
        kind: "op",
        name: op.name,
        method,
        body,
        target: path`v1/ops/${op.name}/${method}`,
      });
      return html("div", { class: "card" }, await METHODS[method](call, inputs.read(), given, op));
    });

  await suggest().catch((error) => {
    const needed = op.inputs?.filter((port) => !port.optional).map((port) => port.name);
    inputs.show(plainInputs(needed ?? ["input 0"]));
    if (error.status !== 422) fill(result, failure(error));
  });
  const open = !op.inputs || op.inputs.some((port) => port.variadic || port.optional);
  return [
    card(
      "Try it",
      form(
        run,
        attributes.element,
        inputs.element,
        row(
          button("Suggest inputs", () => present(result, suggest), { class: "quiet" }),
          open && button("Add an input", inputs.add, { class: "quiet" }),
        ),
        options.element,
        row(
          submit("Forward", { value: "forward" }),
          submit("Backward", { value: "backward", class: null, disabled: op.backward === false }),
          submit("Infer", { value: "infer", class: null }),
        ),
      ),
    ),
    result,
  ];
}

const filled = (inputs) => inputs.filter(({ tensor }) => tensor !== null);
const tensorsOf = (inputs) => filled(inputs).map(({ tensor }) => tensor);

const METHODS = {
  forward(call, inputs, { attrs, device, seed, is_train }, op) {
    const body = { inputs: tensorsOf(inputs), attrs, device, seed, is_train };
    return outcome(call("forward", body), ({ outputs, mutated = [] }) => [
      outputs.map((tensor, i) => tensorView(outputName(op, i), tensor)),
      mutated.map(
        (tensor, i) => tensor && tensorView(`${filled(inputs)[i].name}, changed`, tensor),
      ),
    ]);
  },

  // A random operator must draw the same in the forward that its backward repeats.
  async backward(call, inputs, { attrs, device, seed = 0, out_grads }) {
    const body = { inputs: tensorsOf(inputs), attrs, device, seed };
    if (!out_grads) {
      // Unlike inference, this also finds a shape that depends on the values.
      const { outputs } = await request("POST", call("forward").target, {
        ...body,
        is_train: true,
      });
      out_grads = outputs.map(({ shape, dtype }) => new Ones(shape, dtype));
    }
    return outcome(call("backward", { out_grads, ...body }), ({ grads }) =>
      grads.map((tensor, i) => tensorView(`Gradient of ${filled(inputs)[i].name}`, tensor)),
    );
  },

  infer(call, inputs, { attrs }) {
    const specs = inputs.map(({ tensor }) => specOf(tensor));
    const unusual = (key, usual) =>
      specs.some((spec) => spec[key] !== usual) ? specs.map((spec) => spec[key]) : undefined;
    const shapes = specs.map(({ shape }) => shape);
    const body = {
      shapes,
      dtypes: unusual("dtype", "float32"),
      stypes: unusual("stype", "dense"),
      attrs,
    };
    return outcome(call("infer", body), (reply) => [
      specsView("Input", reply.inputs),
      specsView("Output", reply.outputs),
    ]);
  },
};

function outputName({ outputs }, position) {
  const plain = outputs?.every((port, i) => i > position || !(port.variadic || port.optional));
  return (plain && outputs[position]?.name) || `output ${position}`;
}

function attributeFields(op) {
  if (!op.attributes) {
    const box = textArea("{}");
    const read = () => parseField("Attributes", box.value.trim() || "{}");
    return { element: field("Attributes", box, "as a JSON object"), read };
  }
  const controls = op.attributes.map((attribute) => {
    const { name, type, default: usual } = attribute;
    const choices = choicesOf(type);
    const control = choices
      ? choice(choices, !attribute.required && `${usual} (default)`)
      : textBox({ placeholder: usual });
    control.value = exampleAttribute(op, attribute);
    const element = field(name, control, choices ? null : type);
    return { name, type, control, element, main: attribute.required || control.value !== "" };
  });
  const elements = (main) => controls.filter((c) => c.main === main).map((c) => c.element);
  const [main, rest] = [elements(true), elements(false)];
  const read = () =>
    Object.fromEntries(
      controls
        .filter(({ control }) => control.value !== "")
        .map(({ name, type, control }) => [name, attributeValue(type, control.value)]),
    );
  const more = rest.length > 0 && disclosure(`Optional attributes (${rest.length})`, grid(rest));
  return { element: [main.length > 0 && grid(main), more], read };
}

/** What is not JSON goes as text, since the server also reads MXNet's spelling. */
function attributeValue(type, text) {
  try {
    return /^(str\b|['"])/.test(type) ? text : parse(text);
  } catch {
    return text;
  }
}

function inputFields() {
  const element = html("div", { class: "stack" });
  let boxes = [];

  function append({ name, tensor }) {
    const box = textArea(tensor === undefined ? "" : spell(tensor), {
      placeholder: "[[1, 2], [3, 4]]",
    });
    boxes.push({ name, box });
    element.append(field(name, box));
    return box;
  }

  function show(inputs) {
    boxes = [];
    fill(element);
    inputs.forEach(append);
  }

  const read = () =>
    boxes.map(({ name, box }) => ({ name, tensor: parseField(name, box.value.trim() || "null") }));
  return { element, show, read, add: () => append({ name: `input ${boxes.length}` }).focus() };
}

function optionFields() {
  const [device, seed] = [textBox({ placeholder: "cpu" }), textBox({ inputmode: "numeric" })];
  const [training, gradients] = [choice(["true"], "false"), textArea("", { placeholder: "Ones" })];
  const optional = (name, { value }) => (value.trim() ? parseField(name, value) : undefined);
  return {
    element: disclosure(
      "Options",
      grid(
        field("device", device),
        field("seed", seed),
        field("is_train", training, "for Forward"),
      ),
      field("out_grads", gradients, "for Backward: a list with a tensor for each output"),
    ),
    read: () => ({
      device: device.value.trim() || undefined,
      seed: optional("seed", seed),
      is_train: optional("is_train", training),
      out_grads: optional("out_grads", gradients),
    }),
  };
}
