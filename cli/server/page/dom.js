// Building and updating elements. Strings become text nodes, so nothing here can parse markup.

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} kind
 */
function find(id, kind) {
  const found = document.getElementById(id);
  if (found instanceof kind) return found;
  throw new Error(`the page has no ${kind.name} #${id}`);
}

export const part = (/** @type {string} */ id) => find(id, HTMLElement);
export const input = (/** @type {string} */ id) => find(id, HTMLInputElement);
export const select = (/** @type {string} */ id) => find(id, HTMLSelectElement);
export const textarea = (/** @type {string} */ id) => find(id, HTMLTextAreaElement);

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Partial<HTMLElementTagNameMap[K]>} properties
 * @param {(Node | string)[]} children
 */
export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return /** @type {HTMLElementTagNameMap[K]} */ (element);
}

export const hint = (/** @type {string} */ text) => make("span", { className: "hint" }, text);

/**
 * Text that is the same is left alone, or a live region would say it again.
 * @param {HTMLElement} element
 * @param {string} text
 */
export function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** @type {WeakMap<Element, string>} */
const built = new WeakMap();

/**
 * Rebuilds the children only when `data` has changed, so that focus and selections survive a poll.
 * @template T
 * @param {Element} parent
 * @param {T} data
 * @param {(data: T) => (Node | string)[]} build
 */
export function fill(parent, data, build) {
  const key = JSON.stringify(data);
  if (built.get(parent) === key) return;
  built.set(parent, key);
  parent.replaceChildren(...build(data));
}

/**
 * @param {HTMLSelectElement} list
 * @param {string[][]} choices each a value and its label
 * @param {string} value
 */
export function offer(list, choices, value) {
  fill(list, choices, () => choices.map(([value, label]) => new Option(label, value)));
  pick(list, value);
}

/**
 * Setting a list's value, even to what it is, would move the highlight while it is open.
 * @param {HTMLSelectElement} list
 * @param {string} value
 */
export function pick(list, value) {
  if (list.value !== value) list.value = value;
}

/**
 * Binds a typed field. The function that it returns shows a value, unless the user is still typing one.
 * @param {HTMLInputElement} field
 * @param {(text: string) => void} commit
 */
export function typed(field, commit) {
  let isEditing = false;
  field.addEventListener("input", () => (isEditing = true));
  field.addEventListener("blur", () => (isEditing = false));
  field.addEventListener("change", () => {
    isEditing = false;
    commit(field.value.trim());
  });
  return (/** @type {string} */ text) => {
    if (!isEditing && field.value !== text) field.value = text;
  };
}

/**
 * Handles a form in the page, which the content security policy would not let it leave.
 * @param {string} id
 * @param {() => unknown} handle
 */
export function onSubmit(id, handle) {
  part(id).addEventListener("submit", (event) => {
    event.preventDefault();
    handle();
  });
}
