// The choice of a model, and what its header says.

/** @import {Entry} from "./types.js" */
import { fill, input, make, offer, onSubmit, part, pick, select, write } from "./dom.js";
import { bytes, count, plural, sentence } from "./format.js";
import { choose } from "./planning.js";
import { state, watch } from "./state.js";

const SOURCES = { folder: "Folders", hub: "Hub cache", converted: "Converted" };

/**
 * The name to load an entry by, which clients then send as `model`: its short one, where that is enough.
 * @param {Entry} entry
 * @param {Entry[]} entries
 */
export function nameOf(entry, entries) {
  const isUnique = !entries.some((other) => other !== entry && other.label === entry.label);
  return entry.source === "folder" && entry.format === "gguf" && isUnique ? entry.label : entry.model;
}

/** @returns {[string, string[][]][]} each group's title, and its names with their labels */
function groups() {
  const { models } = state.catalog;
  const listed = new Set(models.map((entry) => nameOf(entry, models)));
  const named = new Set([...state.status.models.map(({ model }) => model), state.name]);
  const from = (/** @type {string} */ source) =>
    models
      .filter((entry) => entry.source === source)
      .map((entry) => [nameOf(entry, models), `${entry.label} (${bytes(entry.bytes)})`]);
  return [
    ["By name", [...named].filter((name) => name && !listed.has(name)).map((name) => [name, name])],
    ...Object.entries(SOURCES).map(
      ([source, title]) => /** @type {[string, string[][]]} */ ([title, from(source)]),
    ),
  ];
}

function summary() {
  const { header, name, error } = state;
  if (!name) return "Only the header is read until you load the model.";
  if (!header) return error ? sentence(error) : "Reading the header…";
  const facts = [
    header.name,
    header.architecture,
    plural(header.block_count, "block") + (header.moe_layers > 0 ? ` (${header.moe_layers} MoE)` : ""),
    bytes(header.tensor_bytes),
    `trained for ${count(header.context_length)} tokens`,
    !header.local && "downloaded or converted when it is loaded",
    header.problem && `cannot be run: ${header.problem}`,
  ];
  return facts.filter(Boolean).join(" · ");
}

const repository = () => state.name.replace(/:[^:/]*$/, "");

select("model").onchange = () => choose(select("model").value);
select("quant").onchange = () =>
  choose(repository() + (select("quant").value && `:${select("quant").value}`));
onSubmit("named", () => input("name").value.trim() && choose(input("name").value.trim()));

/** The repository whose quants are offered. They stay while another of them is read, and so does the focus. */
let offered = { repository: "", quants: /** @type {string[]} */ ([]) };

watch(() => {
  fill(
    select("model"),
    groups().filter(([, names]) => names.length > 0),
    (groups) => [
      make("option", { value: "", disabled: true }, groups.length > 0 ? "Choose a model" : "No models found"),
      ...groups.map(([label, names]) =>
        make("optgroup", { label }, ...names.map(([name, text]) => new Option(text, name))),
      ),
    ],
  );
  pick(select("model"), state.name);
  write(
    part("name-label"),
    state.catalog.downloads ? "Or a hub repository or a path" : "Or a cached repository or a path",
  );

  if (state.header || offered.repository !== repository())
    offered = { repository: repository(), quants: state.header?.quants ?? [] };
  const suffix = state.name.slice(repository().length + 1).toLowerCase();
  const quant = offered.quants.find((quant) => quant.toLowerCase() === suffix) ?? "";
  offer(select("quant"), [["", "Default"], ...offered.quants.map((quant) => [quant, quant])], quant);
  part("quant-field").hidden = offered.quants.length === 0;

  write(part("summary"), summary());
  part("summary").classList.toggle("bad", Boolean(state.header ? state.header.problem : state.error));
});
