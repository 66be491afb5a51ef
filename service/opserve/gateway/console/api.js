// Calling the server.

import { parse } from "./json.js";
import * as tokens from "./tokens.js";

/** Ends in a slash. It has a path where a proxy serves us under one. */
export const ROOT = new URL("..", import.meta.url).href;

/** A template tag that escapes each name in a path. */
export const path = (parts, ...names) => String.raw(parts, ...names.map(encodeURIComponent));

/** The reply's JSON, text or blob. `body` is a file or a document. Asks for tokens. */
export async function request(method, target, body, { admin = false } = {}) {
  const content = body instanceof Blob ? body : JSON.stringify(body);
  for (;;) {
    const kind = admin && tokens.held("admin") ? "admin" : "token";
    const token = tokens.held(kind);
    const reply = await send(method, target, content, token);
    const value = await read(reply);
    if (reply.ok) return value;
    if (token !== tokens.held(kind)) continue; // another call has asked meanwhile

    // Only the text tells this 403 from that for a file outside the library folders.
    const needsAdmin = admin && value.error?.startsWith("this needs the admin token");
    const wanted = needsAdmin ? "admin" : reply.status === 401 && kind;
    if (!wanted || !(await tokens.ask(wanted))) throw refusal(reply, value);
  }
}

export const get = (target) => request("GET", target);

async function send(method, target, body, token) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  try {
    return await fetch(ROOT + target, { method, body, headers, cache: "no-store" });
  } catch (cause) {
    throw new Error("The server cannot be reached.", { cause });
  }
}

async function read(reply) {
  const type = reply.headers.get("content-type") ?? "";
  if (type.startsWith("application/json")) return parse(await reply.text());
  return type.startsWith("text/") ? reply.text() : reply.blob();
}

function refusal({ status }, { error, code, request_id: requestId }) {
  if (!error) return new Error(`The server answered with status ${status}.`);
  return Object.assign(new Error(error), { status, code, requestId });
}
