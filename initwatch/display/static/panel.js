// Wires the markup of `markup.panel_html` to a source of the views in `views.py`. It builds no HTML and no figure.
// A plain script and not a module, so that a notebook can inline it.
globalThis.InitwatchPanel = class {
  highlight = { type: "rect", name: "finding", fillcolor: "#D55E00", line: { width: 0 } };
  rowLimit = 100;

  /** `source` has step(step) and heat(figure), which resolve to views, and `plotly`, if that is still loading. */
  constructor(root, source, onError = console.error) {
    Object.assign(this, { root, source, onError });
    this.parts = Object.fromEntries([...root.querySelectorAll("[data-part]")].map((e) => [e.dataset.part, e]));
    this.loadStep = this.serially(async () => {
      const view = await source.step(this.step);
      if (view.table && view.table !== this.table) this.replaceTable(view.table);
      else this.arrangeTable();
      this.parts.provenance.textContent = view.provenance ?? "";
      this.profiles = view.profiles;
      await this.drawProfiles();
    });
    this.loadHeat = this.serially(async () => {
      if (!this.parts.heat) return;
      this.heat = await source.heat(this.parts.figure.value);
      await this.drawHeat();
    });

    const { slider, figure, filter, table } = this.parts;
    slider.addEventListener("input", () => this.goTo(this.overview.steps[slider.value]));
    figure?.addEventListener("change", this.loadHeat);
    filter?.addEventListener("input", () => this.arrangeTable());
    table?.addEventListener("scroll", () => this.scrolled(table));
    root.addEventListener("click", ({ target }) => this.clicked(target));
  }

  /** Shows a run. Given the same `identity` again, it keeps what the user chose. */
  async show(overview, identity = "run") {
    const previous = identity === this.identity ? this.overview : undefined;
    const { steps, findings, diagnosis } = overview;
    Object.assign(this, { overview, identity });
    if (diagnosis) this.updateDiagnosis(diagnosis, Boolean(previous));
    this.parts.measurements.hidden = !steps.length;
    this.parts.stepper.hidden = steps.length < 2;
    this.parts.slider.max = steps.length - 1;

    // It follows the run from its last step, unless a finding holds it there. A new lead finding takes over.
    const lead = findings[overview.lead];
    const leadIsNew = lead && lead.key !== previous?.findings[previous.lead]?.key;
    if (!previous || leadIsNew) this.selectedKey = lead?.key;
    const follows = !previous?.steps.length || (this.step === previous.steps.at(-1) && this.step !== this.selected?.step);
    const step = leadIsNew ? lead.step : follows ? Infinity : this.step;
    this.markSelection();
    if (steps.length) await Promise.all([this.goTo(step, false), this.loadHeat()]);
  }

  get selected() {
    return this.overview.findings.find(({ key }) => key === this.selectedKey);
  }

  goTo(step, moveMarker = true) {
    const index = this.indexOf(step, this.overview.steps);
    this.step = this.overview.steps[index];
    this.parts.slider.value = index;
    this.parts.slider.setAttribute("aria-valuetext", `step ${this.step}`);
    this.parts.step.textContent = this.step;
    return this.loadStep().then(() => moveMarker && this.drawHeat());
  }

  indexOf(step, steps) {
    return Math.max(0, steps.findLastIndex((other) => other <= step));
  }

  clicked(target) {
    const card = target.closest("[data-finding]");
    if (target.matches("[data-copy]")) this.copy(target);
    else if (target.matches("[data-sort]")) {
      const title = target.dataset.sort;
      this.sort = { title, sign: this.sort?.title === title ? -this.sort.sign : 1 };
      this.arrangeTable();
    } else if (card && !target.closest(".iw-advice") && (target.matches("button") || getSelection().isCollapsed)) {
      const finding = this.overview.findings[card.dataset.finding];
      const off = target.matches("[data-select]") && finding === this.selected;
      this.selectedKey = off ? undefined : finding.key;
      this.markSelection();
      if (this.overview.steps.length) this.goTo(off ? this.step : finding.step);
    }
  }

  copy(button) {
    // navigator.clipboard does not exist on plain HTTP, which is how a remote TensorBoard is usually reached.
    getSelection().selectAllChildren(button.parentElement.querySelector("code"));
    const copied = document.execCommand("copy");
    if (copied) getSelection().removeAllRanges();
    button.textContent = copied ? "Copied" : "Press Ctrl+C";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  }

  markSelection() {
    for (const card of this.root.querySelectorAll("[data-finding]")) {
      const on = this.overview.findings[card.dataset.finding] === this.selected;
      card.classList.toggle("iw-selected", on);
      card.querySelector("[data-select]").setAttribute("aria-pressed", on);
    }
  }

  /** The verdict changes with every step of a live run. Cards that did not are left alone, opened or selected. */
  updateDiagnosis(html, sameRun) {
    const incoming = document.createElement("div");
    incoming.innerHTML = html;
    const [old, sources] = [[...this.parts.diagnosis.children], sameRun ? this.sources : []];
    this.sources = [...incoming.children].map((element) => element.outerHTML);
    [...incoming.children].forEach((element, i) => {
      if (!old[i]) this.parts.diagnosis.append(element);
      else if (sources[i] !== this.sources[i]) old[i].replaceWith(element);
    });
    old.slice(this.sources.length).forEach((element) => element.remove());
  }

  replaceTable(html) {
    const { table } = this.parts;
    const buttons = () => [...table.querySelectorAll("button")];
    const focused = buttons().indexOf(document.activeElement);
    table.innerHTML = this.table = html;
    this.rows = undefined;
    this.arrangeTable();
    buttons()[focused]?.focus({ preventScroll: true });
  }

  arrangeTable() {
    const table = this.parts.table?.querySelector("table");
    if (!table) return;
    this.rows ??= [...table.tBodies[0].rows];
    const query = this.parts.filter.value.toLowerCase();
    const matches = ({ cells }) => `${cells[1].textContent} ${cells[2].textContent}`.toLowerCase().includes(query);
    const rows = this.rows.filter(matches);

    const headings = [...table.tHead.rows[0].cells];
    const column = headings.findIndex((heading) => heading.textContent === this.sort?.title);
    headings.forEach((heading) => heading.removeAttribute("aria-sort"));
    if (column >= 0) {
      headings[column].setAttribute("aria-sort", this.sort.sign > 0 ? "ascending" : "descending");
      const collator = new Intl.Collator("en", { numeric: true });
      const compare = (a, b) =>
        a.dataset.value ? a.dataset.value - b.dataset.value || 0 : collator.compare(a.textContent, b.textContent);
      rows.sort((first, second) => {
        const [a, b] = [first.cells[column], second.cells[column]];
        return !a.textContent - !b.textContent || this.sort.sign * compare(a, b); // blanks last, either way
      });
    }

    const highlighted = new Set(this.selected?.positions);
    const shown = rows.slice(0, this.rowLimit);
    shown.forEach((row) => row.classList.toggle("iw-selected", highlighted.has(Number(row.dataset.position))));
    table.tBodies[0].replaceChildren(...shown);
  }

  /** Laying out thousands of rows would take longer than all the charts, so they are added as the user scrolls. */
  scrolled({ scrollTop, scrollHeight, clientHeight }) {
    if (scrollTop + 2 * clientHeight < scrollHeight || !(this.rowLimit < this.rows?.length)) return;
    this.rowLimit *= 2;
    this.arrangeTable();
  }

  /** For a change of theme. */
  redraw() {
    return Promise.all([this.drawProfiles(), this.drawHeat()]);
  }

  async drawProfiles() {
    if (!this.profiles) return;
    const shapes = (this.selected?.spans ?? []).flatMap(([first, last]) => {
      const stretch = { ...this.highlight, x0: first - 0.5, x1: last + 0.5, yref: "paper", y0: 0, layer: "below" };
      return [{ ...stretch, y1: 1, opacity: 0.07 }, { ...stretch, y1: 0.018 }];
    });
    for (const element of this.root.querySelectorAll("[data-profile]")) {
      await this.draw(element, this.profiles[element.dataset.profile], shapes, []);
    }
  }

  async drawHeat() {
    if (!this.heat) return;
    const { steps, positions, figure } = this.heat;
    const element = this.parts.heat;
    const x = this.indexOf(this.step, steps);
    const pointer = { text: "▼", x, yref: "paper", y: 1, yanchor: "bottom", showarrow: false, borderpad: 0 };
    const rowsBefore = (position) => positions.findLastIndex((other) => other < position) + 1;
    const shapes = (this.selected?.spans ?? []).map(([first, last]) => ({
      ...{ ...this.highlight, xref: "paper", xsizemode: "pixel", xanchor: 0, x0: -7, x1: -2 },
      ...{ y0: rowsBefore(first) - 0.5, y1: rowsBefore(last + 1) - 0.5 },
    }));
    await this.draw(element, figure, shapes, positions.length ? [pointer] : []);
    element.removeAllListeners("plotly_click");
    element.on("plotly_click", ({ points }) => this.goTo(parseInt(points[0].x)));
  }

  async draw(element, { data, layout }, shapes, annotations) {
    const { color, fontFamily } = getComputedStyle(element);
    await this.source.plotly;
    if (!element.layout) {
      let width = element.offsetWidth;
      new ResizeObserver(() => {
        if (![0, width].includes(element.offsetWidth)) Plotly.Plots.resize(element);
        width = element.offsetWidth;
      }).observe(element);
    }
    element.style.height = `${layout.height}px`;
    const own = structuredClone(layout); // Plotly writes the user's zoom into the layout that it is given
    Object.assign(own, { font: { color, family: fontFamily, size: 12 }, uirevision: this.identity });
    own.shapes = [...(own.shapes ?? []), ...shapes];
    own.annotations = [...(own.annotations ?? []), ...annotations];
    const modeBarButtons = [["zoom2d", "pan2d", "resetScale2d", "toImage"]];
    return Plotly.react(element, data, own, { displaylogo: false, typesetMath: false, modeBarButtons });
  }

  /** One call of `task` at a time, and one more if it was asked for meanwhile: a dragged slider must not queue up. */
  serially(task) {
    let running, again;
    const run = async () => {
      do {
        again = false;
        await task().catch(this.onError);
      } while (again);
      running = undefined;
    };
    return () => {
      again = true;
      return (running ??= run());
    };
  }
};
