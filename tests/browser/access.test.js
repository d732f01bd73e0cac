// Who can use the page: by keyboard, on a phone, in the dark, and behind a key. What it is shown stays text.

import assert from "node:assert/strict";
import { test } from "node:test";
import axe from "axe-core";
import { SMALL_GPUS, Server, open, seeded, sees } from "./harness.js";

async function assertAccessible({ page }) {
  await page.evaluate(axe.source);
  const { violations } = await page.evaluate(() => window.axe.run({ preload: false }));
  assert.deepEqual(
    violations.flatMap(({ id, nodes }) => nodes.map(({ target }) => `${id}: ${target}`)),
    [],
  );
}

test("a model is chosen, placed, loaded and asked by keyboard alone", async (t) => {
  const server = await Server.start(t);
  const ui = await open(t, server);
  const { keyboard } = ui.page;
  const tabTo = async (id) => {
    for (let presses = 0; (await ui.focused()) !== id; presses++) {
      assert(presses < 40, `Tab does not reach #${id}`);
      await keyboard.press("Tab");
    }
  };
  const press = async (id, ...keys) => {
    await tabTo(id);
    for (const key of keys) await keyboard.press(key);
    await ui.settled();
  };
  await sees(ui.verdict, /Choose a model/);
  await press("model", "ArrowDown");
  await press("mode-auto", "ArrowRight");
  await press("context", "Home", "ArrowRight");
  await press("layers", "End", "ArrowLeft");
  await press("share-0", "Home", "ArrowRight");
  assert.equal(await ui.focused(), "share-0", "a new verdict leaves the focus where it is");
  assert.equal(await ui.page.evaluate(() => getComputedStyle(document.activeElement).outlineStyle), "solid");
  await press("apply", "Enter");
  await sees(ui.notice, /is loaded/);
  const [{ effective }] = await server.loaded();
  assert.deepEqual([effective.context, effective.gpu_layers, effective.tensor_split], [160, 4, [1, 3]]);

  await press("message", "a", "Shift+Enter", "b", "Enter");
  await sees(ui.log, /^a\nb\s.*\d+ tokens?/s);
});

test("it fits a phone, and meets axe's rules in light and dark", async (t) => {
  const name = `${"long-name-".repeat(12)}.gguf`;
  const server = await Server.start(t, {
    gpus: SMALL_GPUS,
    models: { [name]: seeded("llama-moe") },
    args: [name, "-ub", "32"],
  });
  const ui = await open(t, server, { viewport: { width: 360, height: 740 }, hasTouch: true });
  await ui.textbox("Message").fill("w".repeat(200));
  await ui.button("Send").tap();
  await sees(ui.log, /\d+ tokens?/);
  await ui.radio("Manual").tap();
  await ui.slider("GPU layers").fill("5");
  await ui.enter(ui.spinbutton("Context, in tokens"), 8192);
  await sees(ui.verdict, /Does not fit/);
  const bar = await ui.verdict.boundingBox();
  assert(bar.y > 0 && bar.y + bar.height < 740, "the verdict is in view beside the controls");
  for (const title of ["Companions", "Options"]) await ui.page.getByText(title).tap();

  const backgrounds = new Set();
  for (const [width, colorScheme] of [
    [320, "light"],
    [360, "dark"],
    [800, "light"],
    [1440, "dark"],
  ]) {
    await ui.page.setViewportSize({ width, height: 740 });
    await ui.page.emulateMedia({ colorScheme });
    const overflowing = await ui.page.evaluate(() =>
      [...document.querySelectorAll("html, .card, .log")]
        .filter((box) => box.scrollWidth > box.clientWidth)
        .map((box) => box.id || box.tagName),
    );
    assert.deepEqual(overflowing, [], `at ${width} pixels`);
    await ui.shoot(`${width}-${colorScheme}`);
    await assertAccessible(ui);
    backgrounds.add(await ui.page.evaluate(() => getComputedStyle(document.body).backgroundColor));
  }
  assert.equal(backgrounds.size, 2);
});

test("a key is asked for, and kept in the tab alone", async (t) => {
  const server = await Server.start(t, { key: "open-sesame", args: ["dense.gguf"] });
  const ui = await open(t, server, { failures: /status of 401/ });
  const unlock = async (key) => {
    await sees(() => ui.focused(), "key");
    await ui.page.keyboard.type(`${key}\n`);
  };
  await unlock("wrong");
  await sees(ui.page.getByRole("alert"), /did not accept/);
  await assertAccessible(ui);
  await ui.shoot("key");
  await unlock("open-sesame");
  await sees(ui.verdict, /Loaded/);
  await ui.page.reload();
  await ui.textbox("Message").fill("a");
  await ui.button("Send").click();
  await sees(ui.log, /\d+ tokens?/);

  assert.deepEqual(await ui.page.context().storageState(), { cookies: [], origins: [] });
  assert(!ui.page.url().includes("sesame"));
  await ui.button("Forget key").click();
  await ui.button("Unlock").waitFor();
  assert.equal(await ui.page.evaluate(() => sessionStorage.length), 0);
});

test("names, metadata, errors and replies with markup in them stay text", async (t) => {
  const markup = `"><img src=x onerror=alert(1)><b>&amp;`;
  const name = `${markup}.gguf`;
  const models = { [name]: seeded("llama"), "odd.gguf": seeded("llama", "llama", "<img>") };
  const server = await Server.start(t, { models, args: [name] });
  const holder = server.spawn(["hold", "--device", "Sim1", "--bytes", "1M", "--label", markup, "--", "cat"]);
  t.after(() => holder.kill());
  const ui = await open(t, server, { failures: /status of 40[04]/ });
  const shows = async (part, text) => {
    await sees(async () => (await part.textContent()).includes(text), true);
    assert.equal(await ui.page.locator("main :is(img, b, script)").count(), 0);
  };
  await shows(ui.page.locator("#loaded"), name);
  await shows(ui.combobox("On this machine"), name);
  await shows(ui.group("Sim1"), markup);

  const reply = `${markup}<script>alert(2)</script> [a](javascript:alert(3))`;
  const fenced = ["```html", reply, "```"].join("\n");
  const events = [{ reasoning_content: reply }, { content: `${reply}\n${fenced}` }].map((delta) =>
    JSON.stringify({ choices: [{ delta }] }),
  );
  const body = [...events, JSON.stringify({ error: { message: markup } })]
    .map((data) => `data: ${data}\n\n`)
    .join("");
  await ui.page.route("**/v1/chat/completions", (route) =>
    route.fulfill({ contentType: "text/event-stream", body }),
  );
  await ui.enter(ui.textbox("Message"), markup);
  await shows(ui.log.locator(".user"), markup);
  await shows(ui.log.locator("details"), reply);
  await shows(ui.log.locator(".assistant > .text"), reply);
  await shows(ui.log.locator(".bad"), markup);
  assert.equal(await ui.log.locator("code").textContent(), reply);

  await ui.choose("odd.gguf");
  await shows(ui.page.locator("#summary"), "<img> · 4 blocks");
  await ui.enter(ui.textbox("Or a hub repository or a path"), "./<img src=x>.gguf");
  await shows(ui.page.locator("#summary"), "<img src=x>.gguf");

  const policy = (await fetch(server.url)).headers.get("content-security-policy");
  assert.match(
    policy,
    /^default-src 'none'; script-src 'self'; style-src 'self'; .*require-trusted-types-for 'script'/,
  );
  assert.equal((await fetch(new URL("/page/absent.js", server.url))).status, 404);
});
