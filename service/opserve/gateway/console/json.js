// JSON that keeps the numbers which JavaScript would change, such as an int64 past 2⁵³.

function keepExact(_, value, context) {
  if (typeof value !== "number" || !context) return value;
  const fragile = Math.abs(value) > Number.MAX_SAFE_INTEGER || Object.is(value, -0);
  return fragile ? JSON.rawJSON(context.source) : value;
}

export function parse(text) {
  // A reviver is many times slower, and a model's reply may have millions of numbers.
  const needed = /(?<![.\d])\d{16}|\d[eE]\+?\d|-0(\.0*)?(?![.\d])/.test(text);
  return JSON.parse(text, needed ? keepExact : undefined);
}

/** What the user typed into the field called `name`. */
export function parseField(name, text) {
  try {
    return parse(text);
  } catch (error) {
    throw new Error(`${name} is not JSON: ${error.message}`);
  }
}

export const isObject = (value) =>
  typeof value === "object" && value !== null && !Array.isArray(value) && !JSON.isRawJSON?.(value);

/** On one line, with spaces. `leaf` writes whatever is not a list or an object. */
export function spell(value, leaf = JSON.stringify) {
  if (value?.toJSON) return spell(value.toJSON(), leaf);
  if (Array.isArray(value)) return `[${value.map((item) => spell(item, leaf)).join(", ")}]`;
  if (!isObject(value)) return leaf(value);
  const pairs = Object.entries(value).filter(([, item]) => item !== undefined);
  return `{${pairs.map(([key, item]) => `${JSON.stringify(key)}: ${spell(item, leaf)}`).join(", ")}}`;
}
