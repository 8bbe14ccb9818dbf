// An agent on the Vercel AI SDK. `model.mjs` is the manual's block. On an overflow it starts from a summary.
import { readFileSync } from "node:fs";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";
import { model } from "./model.mjs";

const input = z.object({ path: z.string() });
const tools = {
  read: tool({ inputSchema: input, execute: ({ path }) => readFileSync(path, "utf8") }),
  look: tool({
    inputSchema: input,
    execute: ({ path }) => readFileSync(path, "base64"),
    toModelOutput: ({ output }) => ({
      type: "content",
      value: [{ type: "image-data", data: output, mediaType: "image/png" }],
    }),
  }),
};
const system = "Work in small steps, and say what each one found. ".repeat(200);

async function ask(messages) {
  const result = streamText({ model, system, tools, messages, stopWhen: stepCountIs(8), onError: () => {} });
  for await (const part of result.fullStream) if (part.type === "error") throw part.error;
  return result;
}

const messages = [{ role: "user", content: process.argv[2] }];
try {
  const first = await ask(messages);
  messages.push(...(await first.response).messages, { role: "user", content: "Thanks." });
  await ask(messages); // the SDK sends the earlier reply as item references
  console.log(await first.text);
} catch (error) {
  if (!/maximum context length/.test(error.message)) throw error;
  const summary = await ask([...messages, { role: "user", content: "Sum up what you were doing." }]);
  console.log(await (await ask([{ role: "user", content: await summary.text }])).text);
}
