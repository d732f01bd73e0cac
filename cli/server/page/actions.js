// The bar under the settings: the verdict in a line, Apply, and a load's progress.

import { part, write } from "./dom.js";
import { bytes, sentence, speed } from "./format.js";
import { apply, cancel } from "./machine.js";
import { loadedChoice, state, watch } from "./state.js";

/** The load to follow: this page's own, or else another client's. */
function load() {
  const { applying, status } = state;
  if (!applying) return status.loading[0];
  return (
    status.loading.find(({ model }) => model === applying) ?? {
      model: applying,
      stage: "applying",
      done: 0,
      total: 0,
    }
  );
}

/** While a verdict is still to come, the load itself is judged in the same way. */
function canApply() {
  const { header, outcome, isPending, applying } = state;
  return Boolean(header && !applying && (isPending || (outcome && outcome.action !== "refused")));
}

/** @returns {[string, "good" | "bad" | ""]} */
function verdict() {
  const { outcome, error, name, header } = state;
  if (!name) return ["Choose a model to see whether it fits.", ""];
  if (error) return [header ? sentence(error) : "The model cannot be opened.", "bad"];
  if (!outcome) return ["Planning…", ""];
  const { plan, obstacle, action, evicted } = outcome;
  if (plan.refusal) {
    const { device, need, budget } = plan.refusal;
    return [`Does not fit: ${device} needs ${bytes(need)}, and its budget is ${bytes(budget)}.`, "bad"];
  }
  if (obstacle) return [sentence(obstacle.message), "bad"];
  if (action === "unchanged") return ["Loaded with these settings.", "good"];
  const how = action === "adjusted" ? " Apply adjusts the model in place." : "";
  const gone = evicted.length > 0 ? ` It unloads ${evicted.join(", ")}.` : "";
  return [`Fits, at about ${speed(plan.predicted.generate_tps)} tokens/s.${how}${gone}`, "good"];
}

part("apply").onclick = () => canApply() && apply();
part("cancel").onclick = () => {
  const model = load()?.model;
  part("apply").focus();
  if (model) cancel(model);
};

watch(() => {
  const running = load();
  const [text, tone] = running ? [`${sentence(running.stage)} ${running.model}…`, ""] : verdict();
  write(part("verdict"), text);
  part("verdict").className = tone;
  write(part("notice"), sentence(state.notice.text));
  part("notice").classList.toggle("bad", state.notice.isBad);

  part("progress").hidden = part("cancel").hidden = !running;
  if (running?.total) part("progress-bar").setAttribute("value", String(running.done / running.total));
  else part("progress-bar").removeAttribute("value");
  write(part("progress-text"), running?.total ? `${bytes(running.done)} of ${bytes(running.total)}` : "");

  part("see-remedies").hidden = Boolean(running) || !state.outcome?.plan.refusal?.remedies.length;
  // A disabled button would lose the keyboard's focus.
  part("apply").ariaDisabled = String(!canApply());
  write(part("apply"), loadedChoice() ? "Apply" : state.header?.local === false ? "Fetch and load" : "Load");
});
