// Polls the report, and keeps a card for each of its models.

import { Card } from "./card.js";
import { counted, write } from "./dom.js";

const PERIOD_MS = 1000;
const TIMEOUT_MS = 4000;
const FEW_MODELS = 12; // With no more than these, ensembles start open.

const part = (id) => document.getElementById(id);
let cards = new Map();
let answered = null;
const wasOpen = new Map(); // By name, since a reload may give a model a new card.

function show(report) {
  const [before, time] = [cards, performance.now()];
  const focused = document.activeElement;
  const hadFocus = [...before.values()].find((card) => card.element.contains(focused));
  for (const { name, element } of before.values()) {
    if ("open" in element) wasOpen.set(name, element.open);
  }
  cards = new Map();
  for (const model of report.models) {
    let key = JSON.stringify([model.name, model.version, model.repository, !model.totals]);
    while (cards.has(key)) key += "+"; // Namesakes from two repositories can both fail.
    const open = wasOpen.get(model.name) ??
      (model.steps?.length > 0 && report.models.length <= FEW_MODELS);
    cards.set(key, before.get(key) ?? new Card(model, open));
    cards.get(key).update(model, time);
  }
  const split = [...cards.values()].filter((card) => card.isSplit);
  for (const card of cards.values()) {
    const versions = split.filter(({ name }) => name === card.name);
    card.compare(versions[0] === card ? versions : []);
  }
  for (const [key, card] of before) if (!cards.has(key)) card.element.remove();
  // A card that is in its place is not moved, which would take the focus from it.
  let next = part("models").firstChild;
  for (const { element } of cards.values()) {
    if (element === next) next = next.nextSibling;
    else part("models").insertBefore(element, next);
  }
  if (hadFocus && document.activeElement !== focused) {
    const namesakes = [...cards.values()].filter((card) => card.name === hadFocus.name);
    const heir = namesakes.includes(hadFocus) ? hadFocus : namesakes[0];
    heir?.focus(focused.matches("button") ? "button" : ".head");
  }
  const { total, versions, failed } = report;
  const inAll = versions > total ? ` in ${versions} versions` : "";
  const shown = report.models.length < versions ? `, ${report.models.length} shown` : "";
  write(part("counts"), [
    counted(total, "model") + inAll + (failed ? `, ${failed} failed` : "") + shown,
    counted(report.nodes, "node"),
    counted(report.ingresses, "ingress", "ingresses"),
  ].join(" · "));
  write(part("version"), `Manta ${report.version} ·`);
  answered = new Date();
  setHealth(report.ready ? "ready" : "unready");
  filter();
}

function filter() {
  const words = part("filter").value.toLowerCase().split(/\s+/);
  for (const card of cards.values()) card.element.hidden = !card.matches(words);
  part("empty").hidden = !answered || [...cards.values()].some((card) => !card.element.hidden);
  write(part("empty"), cards.size || part("filter").value ? "No model matches." : "No model is loaded.");
}

function setHealth(state, problem = "") {
  part("health").dataset.state = state;
  write(part("health"), state);
  const age = answered ? ` What is below is from ${answered.toLocaleString()}.` : "";
  write(part("problem"), problem && problem + age);
  part("problem").hidden = !problem;
  document.body.classList.toggle("stale", Boolean(problem));
}

async function poll() {
  let response, body;
  try {
    // Of many models, the server sends only some that match.
    const filter = part("filter").value;
    const url = filter ? `status.json?${new URLSearchParams({ filter })}` : "status.json";
    response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    body = await response.json();
  } catch {
    return setHealth("no answer", "The server does not answer. This page keeps asking.");
  }
  if (response.ok) {
    show(body);
  } else if (response.status === 401) {
    setHealth("restricted", "This page's API key is no longer valid. Reload it to give another.");
  } else if (response.status === 403) {
    const remedy = "Open it through a proxy that adds what is missing.";
    setHealth("restricted", `This page needs access that it lacks: ${body.error}. ${remedy}`);
  } else {
    setHealth("no answer", `The server cannot give its status: ${body.error}.`);
  }
}

async function keepPolling() {
  try {
    if (!document.hidden) await poll();
  } finally {
    setTimeout(keepPolling, PERIOD_MS);
  }
}

part("filter").addEventListener("input", filter);
keepPolling();
