// Choosing a model, changing its settings, and keeping the server's verdict on them up to date.

/** @import {Header, Settings} from "./types.js" */
import * as api from "./api.js";
import { findGpu, isHost, stated, toSend } from "./placement.js";
import { otherModels, state, update } from "./state.js";

export const NO_NOTICE = { text: "", isBad: false };

/** Ends the calls about a model when another is chosen. */
let choice = new AbortController();
/** The choice whose verdict is being asked for, and whether anything has changed since it was asked. */
let asking = /** @type {AbortSignal | null} */ (null);
let isOutdated = false;

/** The body of a validation and of a load. */
export function request() {
  const replace = otherModels().find(({ model }) => model === state.replace)?.model;
  return { ...toSend(state.settings), model: state.name, remember: state.remember, replace };
}

/**
 * Asks for the verdict. One question is out at a time, so answers cannot overtake each other, and a dragged
 * slider asks no faster than the server answers.
 */
export async function preview() {
  const { signal } = choice;
  if (!state.header) return;
  isOutdated = true;
  if (asking === signal) return;
  asking = signal;
  while (isOutdated) {
    isOutdated = false;
    const answer = await api.validate(request(), signal).then(
      (outcome) => ({ outcome, error: "" }),
      (error) => ({ outcome: null, error: api.reason(error) }),
    );
    if (signal.aborted) return;
    if (!isOutdated) update({ ...answer, isPending: false });
    else if (answer.outcome) update(answer);
  }
  asking = null;
}

/** @param {Partial<typeof state>} changes */
export function revise(changes) {
  update({ ...changes, isPending: true, notice: NO_NOTICE });
  preview();
}

/** @param {Settings} fields those that are `undefined` are no longer stated */
export const change = (fields) => revise({ settings: { ...state.settings, ...fields }, origin: "" });

/** Auto is stated, since what is remembered would fill in a field that is left out. */
export function reset() {
  const n_cpu_moe = state.settings.n_cpu_moe ? 0 : undefined;
  revise({
    settings: { gpu_memory_mode: "auto", context: 0, gpu_layers: -1, n_cpu_moe, gpu_ids: [] },
    origin: "",
  });
}

/**
 * A model's settings start as they were last requested, over those that are remembered.
 * @param {Header} header
 */
function startingPoint({ loaded_as, remembered }) {
  const loaded = state.status.models.find(({ model }) => model === loaded_as);
  const settings = { ...remembered, ...stated(loaded?.requested ?? {}) };
  const origin = remembered && !loaded ? ["These settings are remembered from the last load."] : [];
  const gone = settings.gpu_ids?.filter((name) => !isHost(name) && !findGpu(state.devices, name)) ?? [];
  if (gone.length > 0) {
    settings.gpu_ids = settings.gpu_ids?.filter((name) => !gone.includes(name));
    origin.push(`${gone.join(", ")} is not here now, so it is left out.`);
  }
  return { settings, origin: origin.join(" ") };
}

/** @param {string} name */
export async function choose(name) {
  choice.abort();
  choice = new AbortController();
  const { signal } = choice;
  update({
    name,
    header: null,
    outcome: null,
    error: "",
    isPending: true,
    replace: "",
    remember: true,
    notice: NO_NOTICE,
  });
  try {
    const header = await api.inspect(name, signal);
    if (!signal.aborted) revise({ header, ...startingPoint(header) });
  } catch (error) {
    if (!signal.aborted) update({ error: api.reason(error), isPending: false });
  }
}
