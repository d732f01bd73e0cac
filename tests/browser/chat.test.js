// The chat pane.

import assert from "node:assert/strict";
import { test } from "node:test";
import { Server, open, seeded, sees } from "./harness.js";

/** Has the real server answer with these fields added, and collects what the page sent. */
async function amend(ui, fields) {
  const sent = [];
  await ui.page.route("**/v1/chat/completions", (route) => {
    sent.push(route.request().postDataJSON());
    return route.continue({ postData: { ...sent.at(-1), ...fields } });
  });
  return sent;
}

async function say(ui, text) {
  await ui.textbox("Message").fill(text);
  await ui.page.keyboard.press("Enter");
}

test("an answer streams with its speed, goes into the history, and can be stopped", async (t) => {
  const server = await Server.start(t, { args: ["dense.gguf", "-c", "65536"] });
  const ui = await open(t, server, { failures: /status of 400/ });
  // A seeded model says anything. Token 262 is "a".
  const sent = await amend(ui, { logit_bias: { 262: 100 } });
  await ui.page.getByText("Options").click();
  await ui.textbox("System prompt").fill("Be brief.");
  await ui.spinbutton("Temperature").fill("0");
  await ui.spinbutton("Most tokens").fill("12");
  await say(ui, "first");
  await sees(ui.log, /^first\s+a{12}\s+12 tokens · [\d,.]+ tokens\/s · Reached the limit/);

  await ui.spinbutton("Most tokens").fill("");
  await say(ui, "second");
  await sees(ui.log, /second\s+a{8,}\s+[\d,.]+ tokens\/s$/);
  await ui.button("Stop").click();
  await sees(ui.log, /tokens\/s · Stopped$/);
  await sees(async () => (await server.loaded())[0].requests, 0);
  assert.equal(sent[1].temperature, 0);
  assert.deepEqual(
    sent[1].messages.map(({ content }) => content),
    ["Be brief.", "first", "a".repeat(12), "second"],
  );

  await ui.button("New chat").click();
  await sees(ui.log, "");
  const long = "z".repeat(70_000);
  await say(ui, long);
  await sees(ui.page.locator("#chat-hint"), /context/);
  assert.equal(await ui.textbox("Message").inputValue(), long, "a refused message is not lost");
  assert.equal(sent[2].messages.length, 2);
});

test("reasoning is shown apart from the answer", async (t) => {
  const template = "<|{{ message.role }}|>{{ message.content }}</s>{% endfor %}<|assistant|>";
  const thinker = seeded(
    "llama",
    template,
    "{{ message.content }}{# </think> #}{% endfor %}<|assistant|><think>",
  );
  const ui = await open(
    t,
    await Server.start(t, { models: { "thinker.gguf": thinker }, args: ["thinker.gguf"] }),
  );
  await amend(ui, { logit_bias: { 262: 100 }, max_tokens: 6 });
  await say(ui, "think");
  await sees(ui.log, /6 tokens/);
  await sees(ui.log.locator("details"), /^Reasoning\s+a{6}$/);
  assert.equal(await ui.log.locator(".assistant > .text").innerText(), "");
});

test("a stream that fails keeps what it had said", async (t) => {
  const server = await Server.start(t, { args: ["dense.gguf", "-c", "65536"] });
  const ui = await open(t, server);
  await amend(ui, { logit_bias: { 262: 100 } });
  await say(ui, "go on");
  await sees(ui.log, /aaaa/);
  process.kill((await server.loaded())[0].pid, "SIGKILL");
  await sees(ui.log.locator(".bad"), /worker/i);
  await sees(ui.log, /aaaa/);
  await ui.button("Send").waitFor();
});

test("an image can be attached only beside a projector, and is sent as a part", async (t) => {
  const ui = await open(t, await Server.start(t, { args: ["dense.gguf"] }));
  await sees(ui.verdict, /Loaded/);
  assert(await ui.button("Attach image").isHidden());
  await ui.page.route("**/api/status", async (route) => {
    const json = await (await route.fetch()).json();
    json.models[0].plan.companions.push({ kind: "projector", device: "CPU", total: 1 });
    await route.fulfill({ json });
  });
  const sent = await amend(ui, {
    messages: [{ role: "user", content: "a" }],
    max_tokens: 2,
    ignore_eos: true,
  });
  const buffer = await ui.page.screenshot({ clip: { x: 0, y: 0, width: 64, height: 48 } });
  const chooser = ui.page.waitForEvent("filechooser");
  await ui.button("Attach image").click();
  await (
    await chooser
  ).setFiles([
    { name: "one.png", mimeType: "image/png", buffer },
    { name: "two.png", mimeType: "image/png", buffer },
    { name: "notes.txt", mimeType: "text/plain", buffer },
  ]);
  await sees(ui.page.locator("#chat-hint"), /notes\.txt is not a PNG/);
  await ui.button("Remove two.png").click();
  await say(ui, "What is this?");
  await sees(ui.log, /2 tokens/);
  assert.deepEqual(sent[0].messages[0].content, [
    { type: "image_url", image_url: { url: `data:image/png;base64,${buffer.toString("base64")}` } },
    { type: "text", text: "What is this?" },
  ]);
  await sees(() => ui.log.getByRole("img", { name: "one.png" }).evaluate((image) => image.naturalWidth), 64);
  await ui.page.unrouteAll({ behavior: "wait" });
});
