// Has two turns with one of the Node clients, and prints what it saw as JSON.
// Arguments: the client, the server's address, and how many tokens each reply must last.

import { createOpenAI } from "@ai-sdk/openai";
import { generateText, streamText } from "ai";
import OpenAI from "openai";

const [client, url, minTokens] = process.argv.slice(-3);
const question = { role: "user", content: "Hello" };
const requests = [];
const streams = [];

// Slows a streamed reply, and keeps a copy of what goes each way.
async function watchedFetch(address, options) {
  const request = JSON.parse(options.body);
  requests.push(request);
  const body = JSON.stringify({ ...request, min_tokens: request.stream ? Number(minTokens) : 0 });
  const response = await fetch(address, { ...options, body });
  if (request.stream) streams.push(response.clone().text());
  return response;
}

const settings = { baseURL: `${url}/v1`, apiKey: "-", fetch: watchedFetch };

async function withOpenAi() {
  const { responses } = new OpenAI({ ...settings, maxRetries: 0 });
  const stream = responses.stream({ model: "any", input: [question] });
  const seen = { reasoning: "", text: "" };
  stream.on("response.reasoning_text.delta", (event) => (seen.reasoning += event.delta));
  stream.on("response.output_text.delta", (event) => (seen.text = event.snapshot));
  const { output } = await stream.finalResponse();
  const second = await responses.create({ model: "any", input: [question, ...output, question] });
  return { ...seen, second: second.output_text };
}

async function withVercel() {
  const usual = { model: createOpenAI(settings)("any"), maxRetries: 0 };
  const first = streamText({ ...usual, messages: [question] });
  for await (const part of first.fullStream) if (part.type === "error") throw part.error;
  const history = (await first.response).messages;
  const second = await generateText({ ...usual, messages: [question, ...history, question] });
  return { reasoning: await first.reasoningText, text: await first.text, second: second.text };
}

const seen = await { openai: withOpenAi, vercel: withVercel }[client]();
console.log(JSON.stringify({ seen, requests, stream: await streams[0] }));
