// Draws the fleet's workers, from the response of GET /fleet.

import { KeyedList, byId, count, notify, plural, write } from "./dom.js";

const TREND_POINTS = 60;
const ROLES = { prefill: "prefill", decode: "decode", both: "prefill + decode" }; // in the order of their rows

const pools = new KeyedList(byId("pools"), "pool");
const trends = {};

const sum = (workers, field) => workers.reduce((total, worker) => total + worker[field], 0);
const ready = (workers) => workers.filter((worker) => worker.state === "ready").length;
const share = (part, whole) => (whole ? part / whole : 0);
const percent = (fraction) => (fraction > 0 && fraction < 0.005 ? "<1%" : `${Math.round(100 * fraction)}%`);
const rank = (worker) => Object.keys(ROLES).indexOf(worker.role);

export function showFleet(fleet, models) {
  const byModel = new Map(models.map((model) => [model.id, []]));
  for (const worker of [...fleet.workers].sort((a, b) => rank(a) - rank(b) || a.id.localeCompare(b.id))) {
    if (!byModel.has(worker.model)) byModel.set(worker.model, []);
    byModel.get(worker.model).push(worker);
  }
  pools.update(byModel, (view, workers, name) =>
    fillPool(
      view,
      workers,
      models.find(({ id }) => id === name),
      name,
    ),
  );
  showTotals(fleet.workers);
  const served = [...byModel.values()].filter(ready).length;
  if (served === byModel.size) showHealth("Serving", "good");
  else if (served) showHealth(`Serving ${served} of ${byModel.size} models`, "wary");
  else showHealth("No worker is ready", "wary");
  showProblem("");
}

export function showOutage(error) {
  showHealth("Unreachable", "bad");
  showProblem(`${error.message} Trying again every second.`);
}

function showProblem(text) {
  notify(byId("fleet-problem"), text);
  byId("fleet").classList.toggle("stale", Boolean(text));
}

function showHealth(text, tone) {
  write(byId("health"), text);
  byId("health").dataset.tone = tone;
}

function showTotals(workers) {
  const [running, waiting] = [sum(workers, "running"), sum(workers, "waiting")];
  const kv = share(sum(workers, "blocks_in_use"), sum(workers, "blocks_total"));
  write(byId("total-ready"), `${ready(workers)} of ${workers.length}`);
  write(byId("total-hosts"), `on ${plural(new Set(workers.map((worker) => worker.host)).size, "host")}`);
  write(byId("total-running"), count(running));
  write(byId("total-waiting"), count(waiting));
  write(byId("total-kv"), percent(kv));
  extendTrend("running", running);
  extendTrend("waiting", waiting);
  extendTrend("kv", kv);
}

/** Adds a value to a small plot. Its points span the width, however few; its top is their maximum, or at least 1. */
function extendTrend(name, value) {
  const values = (trends[name] = [...(trends[name] ?? [value]), value].slice(-TREND_POINTS));
  const top = Math.max(1, ...values);
  const x = (index) => (100 * index) / (values.length - 1);
  const line = values.map((each, index) => `${x(index)},${19 - (18 * each) / top}`).join(" ");
  const [area, edge] = byId(`trend-${name}`).children;
  area.setAttribute("points", `0,20 ${line} 100,20`);
  edge.setAttribute("points", line);
}

function fillPool(view, workers, model, name) {
  const context = model?.max_model_len ? [`${count(model.max_model_len)}-token context`] : [];
  write(view.name, name);
  write(view.summary, [plural(workers.length, "worker"), ...context].join(" · "));
  view.simulated.hidden = !workers.some((worker) => worker.simulated);
  view.table.hidden = !workers.length;
  view.empty.hidden = Boolean(workers.length);
  view.rows ??= new KeyedList(view.workers, "worker");
  view.rows.update(new Map(workers.map((worker) => [worker.id, worker])), fillWorker);
}

function fillWorker(view, worker) {
  write(view.id, worker.id);
  write(view.place, `${ROLES[worker.role]} · ${worker.host}`);
  write(view.state, worker.state);
  view.state.dataset.tone = worker.state === "ready" ? "good" : "wary";
  for (const field of ["running", "waiting"]) {
    write(view[field], count(worker[field]));
    view[field].classList.toggle("zero", !worker[field]);
  }
  const { blocks_total: total, blocks_in_use: used, blocks_cached: cached, blocks_fetched: fetched } = worker;
  for (const [segment, blocks] of [
    [view.used, used],
    [view.cached, cached],
  ]) {
    segment.style.width = `${100 * share(blocks, total)}%`;
    segment.classList.toggle("some", blocks > 0);
  }
  view.bar.title = `${count(used)} in use and ${count(cached)} cached, of ${plural(total, "block")}`;
  const facts = [`${percent(share(used, total))} in use`, `${percent(share(cached, total))} cached`];
  if (fetched) facts.push(`${count(fetched)} fetched`);
  write(view.blocks, total ? facts.join(" · ") : worker.state === "starting" ? "loading the model" : "no KV cache");
}
