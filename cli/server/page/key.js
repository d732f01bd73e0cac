// The API key: asking for it, and keeping it for this tab alone.

import { input, onSubmit, part, write } from "./dom.js";

const ITEM = "plimsoll.key.v1";

/**
 * A browser may forbid storage. The key then lasts until the page is reloaded.
 * @template T
 * @param {(storage: Storage) => T} use
 */
function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

let current = stored((storage) => storage.getItem(ITEM)) ?? "";

export const key = () => current;
export const isLocked = () => !part("lock").hidden;

function forget() {
  current = "";
  stored((storage) => storage.removeItem(ITEM));
}

/** Asks for the key, since the server has refused a call. */
export function lock() {
  if (isLocked()) return;
  write(part("key-error"), current ? "The server did not accept that key." : "");
  forget();
  part("main").hidden = part("forget-key").hidden = true;
  part("lock").hidden = false;
  input("key").focus();
}

/** @param {() => unknown} retry called once a key has been typed */
export function setUpKey(retry) {
  onSubmit("key-form", () => {
    current = input("key").value.trim();
    input("key").value = "";
    stored((storage) => storage.setItem(ITEM, current));
    part("lock").hidden = true;
    retry();
  });
  part("forget-key").onclick = () => {
    forget();
    location.reload();
  };
}
