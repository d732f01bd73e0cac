// Starts the page.

import "./actions.js";
import "./chat.js";
import "./companions.js";
import "./controls.js";
import "./loaded.js";
import "./memory.js";
import "./picker.js";
import "./split.js";
import { part, write } from "./dom.js";
import { sentence } from "./format.js";
import { isLocked, key, setUpKey } from "./key.js";
import { poll, refreshCatalog } from "./machine.js";
import { preview } from "./planning.js";
import { state, watch } from "./state.js";

watch(() => {
  part("main").hidden = !state.isConnected || isLocked();
  part("forget-key").hidden = !key();
  part("trouble").hidden = !state.trouble;
  write(part("trouble"), state.trouble && `${sentence(state.trouble)}. The page keeps trying.`);
});

setUpKey(async () => {
  await poll();
  preview();
  part("model").focus();
});

document.addEventListener("visibilitychange", () => {
  if (document.hidden || isLocked()) return;
  poll();
  refreshCatalog();
});

poll();
