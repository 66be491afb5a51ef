// Attributes and inputs with which an operator is likely to run.

import { path, request } from "./api.js";
import { nested, sizeOf } from "./tensors.js";

const BY_TYPE = { int: "2", float: "0.5", bool: "false", dtype: "float64" };
const BY_NAME = { a_min: "0.25", axis: "0", begin: "0", heads: "1", nsize: "3", num_layers: "1" };
const POSITIONS = /^(index|indices|label)$/;
const LENGTHS = /length$/;
const MOST_VALUES = 2000;

const [MATRIX, IMAGE] = [
  [2, 2],
  [1, 2, 4, 4],
];
const FIRST_SHAPES = [[2, 3], MATRIX, IMAGE, [2, 2, 6]];

// The standard operators for which the guesses above do not do.
const KNOWN = new Map(
  Object.entries({
    _arange: { attrs: { start: "0", stop: "5" } },
    _full: { attrs: { shape: "[2, 3]" } },
    _ones: { attrs: { shape: "[2, 3]" } },
    _zeros: { attrs: { shape: "[2, 3]" } },
    _random_normal: { attrs: { shape: "[2, 3]" } },
    _random_uniform: { attrs: { shape: "[2, 3]" } },
    broadcast_to: { attrs: { shape: "[2, 3]" }, shapes: [[1, 3]] },
    Convolution: { shapes: [IMAGE] },
    Crop: { attrs: { h_w: "[2, 2]" }, shapes: [IMAGE] },
    Deconvolution: { shapes: [IMAGE] },
    depth_to_space: { shapes: [[1, 4, 2, 2]] },
    _image_resize: { attrs: { size: "[3, 3]" }, shapes: [[2, 2, 3]] },
    pick: { shapes: [[2, 3], [2]] },
    Pooling_v1: { attrs: { kernel: "[2, 2]" }, shapes: [IMAGE] },
    Pooling: { attrs: { kernel: "[2, 2]" }, shapes: [IMAGE] },
    Pad: { attrs: { pad_width: "[0, 0, 0, 0, 1, 1, 1, 1]" }, shapes: [IMAGE] },
    Reshape: { attrs: { shape: "[3, 2]" } },
    reverse: { attrs: { axis: "[1]" } },
    slice: { attrs: { begin: "[0, 1]", end: "[2, 3]" } },
    ROIPooling: { shapes: [IMAGE, [1, 5]] },
    _contrib_interleaved_matmul_encdec_qk: {
      shapes: [
        [2, 1, 2],
        [2, 1, 4],
      ],
    },
    _contrib_MultiBoxTarget: {
      shapes: [
        [1, 2, 4],
        [1, 1, 5],
        [1, 2, 2],
      ],
    },
    _contrib_ROIAlign: { shapes: [IMAGE, [1, 5]] },
  }),
);

/** The values that a type such as `'max' | 'avg' | None` allows, or null if they are not listed. */
export function choicesOf(type) {
  const parts = type.match(/'[^']*'|"[^"]*"|[^|\s][^|]*/g) ?? [];
  const named = parts.map((part) => part.trim()).filter((part) => part !== "None");
  if (named.join() === "bool") return ["true", "false"];
  if (!named.length || !named.every((part) => /^(['"]|-?\d+$)/.test(part))) return null;
  return named.map((part) => part.replace(/^['"]|['"]$/g, ""));
}

export function exampleAttribute(op, { name, type, required }) {
  const known = KNOWN.get(op.name)?.attrs ?? {};
  if (Object.hasOwn(known, name)) return known[name];
  if (!required) return "";
  if (type.startsWith("tuple")) return "[2, 2]";
  const guess = Object.hasOwn(BY_NAME, name) ? BY_NAME[name] : BY_TYPE[type.split(" ")[0]];
  return choicesOf(type)?.[0] ?? guess ?? "";
}

/** `{name, tensor}` for each input that the operator has with these attributes. */
export async function exampleInputs(op, attrs) {
  const names = await inputNames(op, attrs);
  const known = KNOWN.get(op.name)?.shapes;
  const guesses = known ? [known] : FIRST_SHAPES.map((shape) => [shape]);
  for (const given of guesses) {
    const specs = await complete(
      op,
      attrs,
      names.map((_, i) => given[i] ?? null),
    );
    if (specs) return specs.map((spec) => ({ name: spec.name, tensor: tensorFor(spec) }));
  }
  return plainInputs(names);
}

/** The last resort, which needs no word from the operator. */
export const plainInputs = (names) =>
  names.map((name) => ({ name, tensor: tensorFor({ name, shape: MATRIX }) }));

async function inputNames(op, attrs) {
  const texts = Object.entries(attrs).map(([name, value]) => [
    name,
    typeof value === "string" ? value : JSON.stringify(value),
  ]);
  const several = op.inputs?.some((port) => port.variadic && !port.optional);
  const node = { op: op.name, attrs: Object.fromEntries(texts) };
  if (several) node.input_count = op.inputs.length + 1;
  const { nodes } = await request("POST", "v1/symbols/ports", { nodes: [node] });
  return nodes[0].inputs;
}

/** Asks the operator for the other shapes; those that it leaves open are like the first. */
async function complete(op, attrs, shapes) {
  const infer = async (shapes) => {
    const dtypes = shapes.map(() => null);
    return (await request("POST", path`v1/ops/${op.name}/infer`, { shapes, dtypes, attrs })).inputs;
  };
  try {
    let specs = await infer(shapes);
    if (specs.some(({ shape }) => !shape || shape.includes(null))) {
      specs = await infer(
        specs.map(({ shape }) => shape?.map((extent) => extent ?? 2) ?? shapes[0]),
      );
    }
    return specs;
  } catch (error) {
    if (error.status === 422) return null;
    throw error;
  }
}

function tensorFor({ name, shape, dtype }) {
  const whole = dtype && !dtype.startsWith("float");
  if (sizeOf(shape) > MOST_VALUES) throw new Error(`${name} is too large to suggest values for`);
  // Between 0 and 1, where nearly every function is defined.
  let value = (i) => (((i * 4 + name.length) % 9) + 1) / 10;
  if (whole || POSITIONS.test(name)) value = (i) => i % 2;
  if (LENGTHS.test(name)) value = () => 1;
  const data = nested(shape, value);
  return !dtype || dtype === "float32" ? data : { dtype, data };
}
