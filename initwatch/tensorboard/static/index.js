// The tab: a list of runs beside the panel, kept up to date and in TensorBoard's theme.
import "./panel.js";

const POLL_MILLISECONDS = 2000;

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
  overlaid = new Set();

  constructor() {
    const source = {
      plotly: load("script", { src: "./plotly.js" }), // the findings need not wait for it
      step: (step) => get("step", [["run", this.run], ["step", step], ...this.others.map((name) => ["overlay", name])]),
      heat: (figure) => get("heat", { run: this.run, figure }),
    };
    this.panel = new InitwatchPanel(document.querySelector("#panel"), source, (error) => this.fail(error));
    this.refresh = this.panel.serially(() => this.update());
    document.querySelector("#runs").addEventListener("change", ({ target }) => {
      if (target.type === "radio") this.run = target.value;
      else if (target.checked) this.overlaid.add(target.value);
      else this.overlaid.delete(target.value);
      this.refresh();
    });
  }

  get others() {
    return this.runs.map(({ name }) => name).filter((name) => this.overlaid.has(name) && name !== this.run);
  }

  fail(error) {
    this.shown = undefined;
    const problem = document.querySelector("#problem");
    problem.textContent = error instanceof TypeError ? "TensorBoard does not answer. Trying again." : error.message;
    problem.hidden = false;
  }

  async update() {
    const runs = (this.runs = await get("runs"));
    document.querySelector("#problem").hidden = true;
    document.querySelector("#loading").hidden = true;
    document.querySelector("#empty").hidden = runs.length > 0;
    document.querySelector("#content").hidden = runs.length === 0;
    if (!runs.length) return;
    if (!runs.some(({ name }) => name === this.run)) {
      this.run = runs.reduce((newest, run) => (run.started > newest.started ? run : newest)).name;
    }
    this.listRuns();
    const state = JSON.stringify([this.run, runs.filter(({ name }) => name === this.run || this.overlaid.has(name))]);
    if (state === this.shown) return;
    this.shown = state;
    const run = this.run;
    await this.panel.show(await get("overview", { run }), run);
  }

  listRuns() {
    const list = document.querySelector("#runs");
    const names = JSON.stringify(this.runs.map(({ name }) => name));
    if (names !== this.listed) {
      list.replaceChildren(...this.runs.map(() => document.querySelector("#run").content.cloneNode(true)));
      this.listed = names;
    }
    this.runs.forEach(({ name, status, sign, summary }, index) => {
      const row = list.children[index];
      const [radio, checkbox] = row.querySelectorAll("input");
      const current = name === this.run;
      row.className = `iw-${status}`;
      row.querySelector(".iw-sign").textContent = sign;
      row.querySelector("b").textContent = name;
      row.querySelector(".iw-muted").textContent = summary;
      Object.assign(radio, { value: name, checked: current });
      Object.assign(checkbox, { value: name, checked: current || this.overlaid.has(name), disabled: current });
      checkbox.setAttribute("aria-label", `Overlay ${name}`);
    });
  }

  async follow() {
    const start = performance.now();
    // TensorBoard keeps the frame of a tab that was left, with no size.
    if (!document.hidden && innerWidth) await this.refresh();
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
  const tab = new Tab();
  new MutationObserver(() => {
    applyTheme();
    tab.panel.redraw();
  }).observe(host, { attributeFilter: ["class"] });
  applyTheme();
  tab.follow();
}
