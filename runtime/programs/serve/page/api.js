// Requests to the server. Paths are relative, so that the page also works under a proxy's prefix.

import {byId} from "./dom.js";

const EVENT_PREFIX = "data: ";

// Returns the response, or throws an error with the server's message and the HTTP `status`.
// The API key is read from its field each time, and is never stored.
async function request(path, options = {}) {
  const headers = {"Content-Type": "application/json", "Authorization": `Bearer ${byId("key").value}`};
  const response = await fetch(path, {...options, headers});
  if (response.ok) return response;
  if (response.status === 401) byId("key").hidden = false;
  // An error that comes from a proxy need not be JSON.
  const body = await response.json().catch(() => null);
  const error = new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
  error.status = response.status;
  throw error;
}

export async function getJson(path) {
  return (await request(path)).json();
}

// Yields the chunks of a chat completion. Throws if the server reports an error or the stream breaks off.
export async function* streamChat(members, signal) {
  const body = JSON.stringify({...members, stream: true, return_progress: true, timings_per_token: true});
  const response = await request("v1/chat/completions", {method: "POST", body, signal});
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unfinishedLine + part.value).split("\n");
    unfinishedLine = lines.pop();
    for (const line of lines) {
      if (!line.startsWith(EVENT_PREFIX)) continue;
      const data = line.slice(EVENT_PREFIX.length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply was finished.");
}
