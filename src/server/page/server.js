// Requests to the server, and what to say when they fail.

// A stream has a heartbeat every two seconds, so this much silence is trouble.
const SILENCE_MS = 8000;
const UNREACHABLE = `The server at ${location.host} cannot be reached. Check that pulsar serve is running, then try again.`;
const BROKEN = "The connection broke before the reply ended. Check that pulsar serve is still running, then regenerate.";
const SILENT = "The server has stopped responding. It may be suspended or out of memory, or the network is down. " +
  "Wait, or restart pulsar serve.";

// It may have the `field` at fault, `isRefusal` if sending the same again cannot help, and `isTooLong`.
class Failure extends Error {
  constructor(message, details) {
    Object.assign(super(message), details);
  }
}

function keyFailure(key) {
  if (!key) return new Failure("This server needs an API key. Enter it under Settings.", { field: settings.key });
  const [odd] = key.match(/[^ -~]/u) ?? [];
  const code = odd?.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  const fault = odd ? `It holds the character ${odd} (U+${code}), which may have come in with copying.`
    : "It is not the one that the server was started with.";
  return settingFailure(settings.key, "Wrong key.", `The API key is wrong. ${fault} Correct it under Settings.`);
}

function failureOf(status, { message, code, param } = {}) {
  if (code === "context_length_exceeded" || status === 413) {
    const [, tokens] = message?.match(/(\d+) tokens/) ?? [];
    const size = tokens ? `${tokens} tokens, in a context of ${contextTokens ?? "fewer"}` : "more than the server takes";
    return new Failure(size, { isRefusal: true, isTooLong: true });
  }
  if (status === 429) return new Failure("The server is busy, and its queue is full. Try again in a moment.");
  if (!message) return new Failure(`A proxy answered ${status}. Check that pulsar serve is running behind it, then try again.`);
  if (status !== 400) return new Failure(`The server says: ${message}.${status >= 500 ? " Check its log, then try again." : ""}`);
  const [field, text] = [param && settings.namedItem(param), `The server refused this: ${message}.`];
  return Object.assign(field ? settingFailure(field, message, text) : new Failure(text), { isRefusal: true });
}

async function request(path, options) {
  const key = settings.key.value.trim();
  if (/[\0-\x1f\x7f]/.test(key)) throw keyFailure(key);
  // A header takes bytes, and the server reads them as UTF-8.
  const bytes = Array.from(new TextEncoder().encode(key), (byte) => String.fromCharCode(byte)).join("");
  const headers = key ? { Authorization: `Bearer ${bytes}` } : {};
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw new Failure(error.name === "TimeoutError" ? SILENT : UNREACHABLE);
  });
  if (response.ok) return response;
  if (response.status === 401) throw keyFailure(key);
  throw failureOf(response.status, (await response.json().catch(() => null))?.error);
}

async function requestJson(path) {
  const response = await request(path, { signal: AbortSignal.timeout(SILENCE_MS) });
  return response.json().catch(() => Promise.reject(new Failure(SILENT)));
}

// Yields {activity, share} until the reply begins, then its chunks, up to the one that finishes it.
async function* completion(messages, signal) {
  const system = settings.system.value.trim();
  if (system) messages = [{ role: "system", content: system }, ...messages];
  const body = JSON.stringify({ messages, stream: true, ...samplingFields() });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = ""; ; ) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw new Failure(BROKEN);
    const lines = (held + value).split("\n");
    held = lines.pop();
    for (const line of lines) {
      const [, done, total] = line.match(/^: prompt (\d+)\/(\d+)/) ?? [];
      if (total) yield { activity: `Reading the prompt: ${done} of ${total} tokens`, share: done / total };
      else if (line === ": queued") yield { activity: "Waiting for an earlier request" };
      else if (!line.startsWith("data: {")) yield {};
      else {
        const { error, choices: [choice] = [], usage, timings } = JSON.parse(line.slice("data: ".length));
        if (error) throw failureOf(500, error);
        const { content, reasoning_content: reasoning } = choice.delta;
        const figures = choice.finish_reason && { ...timings, total: usage.total_tokens, finish: choice.finish_reason };
        yield { content, reasoning, figures };
        if (figures) return;
      }
    }
  }
}

