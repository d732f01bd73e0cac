// All that the page knows. Each view draws itself from this, after every change.

/** @import {Catalog, Device, Header, Outcome, Settings, Status} from "./types.js" */

export const state = {
  /** Whether the server has answered yet. */
  isConnected: false,
  /** Why the server or its devices do not answer now. */
  trouble: "",
  devices: /** @type {Device[]} */ ([]),
  status: /** @type {Status} */ ({ models: [], loading: [] }),
  catalog: /** @type {Catalog} */ ({ downloads: true, models: [] }),

  /** The chosen model, and its header once that is read. */
  name: "",
  header: /** @type {Header | null} */ (null),
  /** What the controls state, and where that came from. */
  settings: /** @type {Settings} */ ({}),
  origin: "",
  remember: true,
  replace: "",

  /** The server's last verdict, or why there is none. */
  outcome: /** @type {Outcome | null} */ (null),
  error: "",
  /** Whether the verdict on the present settings is still to come. */
  isPending: false,

  /** The model that this page is loading. */
  applying: "",
  /** How the last action ended. */
  notice: { text: "", isBad: false },
};

/** @type {(() => void)[]} */
const views = [];

export const watch = (/** @type {() => void} */ view) => views.push(view);

/** @param {Partial<typeof state>} changes */
export function update(changes) {
  Object.assign(state, changes);
  views.forEach((view) => view());
}

/** The chosen model's entry in the status, if it is loaded. */
export function loadedChoice() {
  const names = [state.name, state.header?.loaded_as];
  return state.status.models.find(({ model, aliases }) =>
    [model, ...aliases].some((name) => names.includes(name)),
  );
}

/** The loaded models beside the chosen one. */
export const otherModels = () => state.status.models.filter((model) => model !== loadedChoice());
