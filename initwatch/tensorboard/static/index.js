// The tab: a table of runs beside the panel, kept up to date and in TensorBoard's theme.
import "./panel.js";
import { readView, writeView } from "./address.js";

const POLL_MILLISECONDS = 2000;
const FEW_RUNS = 5;
const $ = (selector) => document.querySelector(selector);

async function request(route, parameters = []) {
  const response = await fetch(`./${route}?${new URLSearchParams(parameters)}`);
  if (!response.ok) throw new Error(await response.text());
  return response;
}

const get = async (route, parameters) => (await request(route, parameters)).json();

function load(tag, attributes) {
  return new Promise((onload, onerror) => {
    document.head.append(Object.assign(document.createElement(tag), { ...attributes, onload, onerror }));
  });
}

class Tab {
  /** What the user chose, besides the panel's own choice: `run`, `overlay`, `runFilter` and `runSort`. */
  choice = {};
  runs = [];

  constructor(plotly) {
    const shown = () => this.shown.map(({ name }) => ["run", name]);
    this.source = {
      plotly,
      overview: () => get("overview", shown()),
      timeline: (window = []) => get("timeline", [...shown(), ...window.map((step) => ["window", step])]),
      step: (step) => get("step", [...shown(), ["step", step]]),
      heat: (statistic) => get("heat", [...shown(), ["statistic", statistic]]),
      onChoice: () => this.save(),
      onError: (error) => this.fail(error),
    };
    this.panel = new InitwatchPanel($("#panel"), this.source);
    this.table = new InitwatchTable($("#runs"), ({ filter = this.choice.runFilter, sort = this.choice.runSort }) => {
      this.choose({ runFilter: filter, runSort: sort });
    });
    $("#runs").addEventListener("change", ({ target: { type, value, checked } }) => {
      const others = (this.choice.overlay ?? []).filter((name) => name !== value);
      if (type === "checkbox") this.choose({ overlay: checked ? [...others, value] : others });
      if (type !== "radio") return;
      Object.assign(this.panel.choice, { step: undefined, finding: undefined });
      this.choose({ run: value });
    });
    this.restore();
    parent.addEventListener("hashchange", () => "run" in readView() && this.restore().show());
  }

  restore() {
    const { run, overlay, runFilter, runSort, ...rest } = readView();
    this.choice = { run, overlay, runFilter, runSort };
    this.panel.choice = rest;
    return this;
  }

  /** Browsers limit how often the address may change, and a dragged slider would pass that. */
  save() {
    this.saving ??= setTimeout(() => {
      this.saving = undefined;
      if (innerWidth) writeView({ ...this.choice, ...this.panel.choice });
    }, 300);
  }

  choose(change) {
    Object.assign(this.choice, change);
    return this.show();
  }

  fail(error) {
    $("#problem").textContent = error instanceof TypeError ? "TensorBoard does not answer. Trying again." : error.message;
    $("#problem").hidden = false;
    $("#panel").hidden = $("#panel").dataset.run !== this.choice.run; // never one run's figures under another's name
    this.hasFailed = true;
  }

  async show() {
    const { runs, choice, table } = this;
    if (!runs.length) return;
    const named = (name) => runs.find((run) => run.name === name);
    const run = named(choice.run) ?? runs.reduce((newest, other) => (other.started > newest.started ? other : newest));
    choice.run = run.name;
    this.shown = [run, ...runs.filter((other) => other !== run && choice.overlay?.includes(other.name))];
    this.save();

    table.rows.forEach((row) => {
      const [radio, checkbox] = row.querySelectorAll("input");
      radio.checked = checkbox.disabled = row.dataset.key === run.name;
      checkbox.checked = this.shown.some(({ name }) => name === row.dataset.key);
    });
    table.arrange(choice.runFilter, choice.runSort);
    if (this.source.identity !== run.name) table.reveal(run.name);
    $("#name").textContent = run.name;
    $("#swatch").style.background = run.colour;
    Object.assign(this.source, { identity: run.name, revision: this.shown.map(({ name, revision }) => [name, revision]) });
    await this.panel.render();
  }

  async poll() {
    const { runs, table } = await get("runs");
    this.runs = runs;
    this.table.setContent(table);
    $("#loading").hidden = true;
    $("#empty").hidden = runs.length > 0;
    $("#content").hidden = runs.length === 0;
    $("#runs").hidden = runs.length < 2;
    $("#content").classList.toggle("iw-sweep", runs.length > FEW_RUNS);
    $("#panel").hidden = this.hasFailed = false;
    await this.show();
    $("#problem").hidden = !this.hasFailed;
  }

  async follow() {
    const start = performance.now();
    // TensorBoard keeps the frame of a tab that was left, with no size.
    if (!document.hidden && innerWidth) await this.poll().catch((error) => this.fail(error));
    setTimeout(() => this.follow(), Math.max(POLL_MILLISECONDS, 3 * (performance.now() - start)));
  }
}

export async function render() {
  const host = parent.document.body;
  const applyTheme = () => document.documentElement.classList.toggle("dark", host.classList.contains("dark-mode"));
  applyTheme();
  document.documentElement.lang = "en";
  const [body] = await Promise.all([
    request("body").then((response) => response.text()),
    load("link", { rel: "stylesheet", href: "./style.css" }),
  ]);
  document.body.innerHTML = body;
  const tab = new Tab(load("script", { src: "./plotly.js" })); // the findings need not wait for it
  new MutationObserver(() => {
    applyTheme();
    tab.show();
  }).observe(host, { attributeFilter: ["class"] });
  applyTheme();
  tab.follow();
}
