// Usage: streamed|whole. Runs a loop of tool calls with the AI SDK, and prints its reasoning and its answer.

import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";
import { model } from "./tokenyard.mjs";

const result = await { streamed: streamText, whole: generateText }[process.argv[2]]({
  model,
  prompt: "Look up the tides.",
  tools: { tide: tool({ inputSchema: z.object({ port: z.string() }), execute: ({ port }) => `High water at ${port}` }) },
  stopWhen: stepCountIs(10),
  maxRetries: 0,
});
for (const step of await result.steps) console.log(step.reasoningText, step.text);
