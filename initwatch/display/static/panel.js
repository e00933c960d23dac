// Wires the markup of `markup.panel_html` to a source of the views in `views.py`. It builds no HTML and no figure.
// A plain script and not a module, so that a notebook can inline it.
globalThis.InitwatchPanel = class {
  highlight = { type: "rect", name: "finding", fillcolor: "#D55E00", line: { width: 0 } };
  /** What the user chose: `step` (a number, or "last"), `finding`, `statistic`, `filter` and `sort`. */
  choice = {};
  done = {};

  /**
   * `source` has overview(), timeline(window), step(step) and heat(statistic), which resolve to views. It may have
   * `identity` (of the run), `revision` (of its data), `plotly` (if that is still loading), onChoice() and onError().
   */
  constructor(root, source) {
    Object.assign(this, { root, source });
    this.parts = Object.fromEntries([...root.querySelectorAll("[data-part]")].map((e) => [e.dataset.part, e]));
    const { slider, statistic, layers } = this.parts;
    this.defaultStatistic = statistic?.value;
    this.table = layers && new InitwatchTable(layers, (change) => this.choose(change));
    slider.addEventListener("input", () => {
      this.choose({ step: slider.value === slider.max ? "last" : this.overview.steps[slider.value] });
    });
    statistic?.addEventListener("change", () => this.choose({ statistic: statistic.value }));
    root.addEventListener("click", ({ target }) => this.clicked(target));
  }

  choose(change) {
    Object.assign(this.choice, change);
    this.source.onChoice?.();
    return this.render();
  }

  /** Brings the page up to date. One at a time, and once more if asked meanwhile: a dragged slider must not queue up. */
  render() {
    this.isOutdated = true;
    return (this.rendering ??= (async () => {
      while (this.isOutdated) {
        this.isOutdated = false;
        await this.update().catch(this.source.onError ?? console.error);
      }
      this.rendering = undefined;
    })());
  }

  /** Runs `task` only if `inputs` differ from those with which it last succeeded, and resolves to its result. */
  async ifChanged(name, inputs, task) {
    const key = JSON.stringify(inputs);
    if (this.done[name]?.key !== key) this.done[name] = { key, result: await task() };
    return this.done[name].result;
  }

  async update() {
    const { source, parts } = this;
    const { identity, revision } = source;
    const load = (name, argument) => this.ifChanged(name, [identity, revision, argument], () => source[name](argument));
    if (identity !== this.identity) this.window = undefined;
    const overview = await load("overview");
    if (identity !== source.identity) return;
    const { steps, findings, opensAt } = (this.overview = overview);
    this.showText(overview, identity === this.identity);
    this.root.classList.toggle("iw-switching", identity !== (this.root.dataset.run ?? identity));
    this.identity = identity;
    this.selected = findings.find(({ key }) => key === this.choice.finding);
    this.markSelection();

    // Until the user picks a step, it is that of the leading alarm, or else the latest.
    const wanted = this.choice.step === "last" ? steps.at(-1) : (this.choice.step ?? opensAt ?? steps.at(-1));
    const statistic = this.choice.statistic ?? this.defaultStatistic;
    const [timeline, step, heat] = await Promise.all([
      parts.timeline && load("timeline", this.window),
      steps.length && load("step", wanted),
      steps.length && parts.heat && load("heat", statistic),
      source.plotly,
    ]);
    if (identity !== source.identity) return;
    parts.measurements.hidden = !step;
    if (step) this.showStep(step, wanted);
    if (heat) parts.statistic.value = statistic;
    const look = [identity, revision, getComputedStyle(this.root).color, this.selected?.key, step.step];
    if (timeline) await this.ifChanged("drawTimeline", [look, this.window], () => this.drawTimeline(timeline, step.step));
    if (step) await this.ifChanged("drawProfiles", [look, wanted], () => this.drawProfiles(step));
    if (heat) await this.ifChanged("drawHeat", [look, statistic], () => this.drawHeat(heat, step.step));
    if (identity) this.root.dataset.run = identity;
    this.root.classList.remove("iw-switching");
  }

  /** The verdict changes with every step of a live run. Cards that did not are left alone, opened or selected. */
  showText({ verdict, findings_html }, isSameRun) {
    if (verdict === undefined) return; // the page came with them
    for (const [part, html] of [[this.parts.verdict, verdict], [this.parts.findings, findings_html]]) {
      if (isSameRun && part.html === html) continue;
      const incoming = [...Object.assign(document.createElement("div"), { innerHTML: (part.html = html) }).children];
      const [old, sources] = [[...part.children], isSameRun ? part.sources : []];
      part.sources = incoming.map((element) => element.outerHTML);
      incoming.forEach((element, i) => {
        if (!old[i]) part.append(element);
        else if (sources[i] !== part.sources[i]) old[i].replaceWith(element);
      });
      old.slice(incoming.length).forEach((element) => element.remove());
    }
  }

  showStep({ step, table, provenance }, wanted) {
    const { parts, overview } = this;
    parts.slider.hidden = overview.steps.length < 2;
    parts.stepper.hidden = parts.slider.hidden && !parts.timeline;
    parts.slider.max = overview.steps.length - 1;
    if (!this.isOutdated) parts.slider.value = this.indexOf(step, overview.steps); // not while it is being dragged
    parts.slider.ariaValueText = `step ${step}`;
    parts.step.textContent = step;
    const moved = step === wanted ? "" : `There are no layer statistics here for step ${wanted}, so these are of step ${step}. `;
    parts.provenance.textContent = moved + provenance;
    if (!this.table) return;
    if (table) this.table.setContent(table);
    const highlighted = new Set(this.selected?.rows);
    this.table.rows.forEach((row) => row.classList.toggle("iw-selected", highlighted.has(Number(row.dataset.key))));
    this.table.arrange(this.choice.filter, this.choice.sort);
  }

  indexOf(step, steps) {
    return Math.max(0, steps.findLastIndex((other) => other <= step));
  }

  clicked(target) {
    const card = target.closest("header")?.closest("[data-finding]");
    if (target.matches("[data-copy]")) this.copy(target);
    else if (card && this.overview && (target.matches("button") || getSelection().isCollapsed)) {
      const { key, step } = this.overview.findings[card.dataset.finding];
      this.choose(key === this.choice.finding ? { finding: undefined } : { finding: key, step });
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
      card.querySelector("[data-select]").ariaPressed = on;
    }
  }

  drawTimeline({ figure }, step) {
    const element = this.parts.timeline;
    const line = { color: getComputedStyle(element).color, width: 1 };
    const cursor = { type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line, opacity: 0.5, layer: "below" };
    const events = {
      click: ({ points }) => this.choose({ step: Math.round(points[0].x) }),
      relayout: () => {
        const { autorange, range } = element.layout.xaxis;
        this.window = autorange ? undefined : [...range];
        this.render();
      },
    };
    const shapes = figure.data.length && step !== undefined ? [cursor] : [];
    return initwatchPlot(element, figure, { identity: this.identity, shapes, events });
  }

  async drawProfiles({ profiles }) {
    const shapes = (this.selected?.spans ?? []).flatMap(([first, last]) => {
      const stretch = { ...this.highlight, x0: first - 0.5, x1: last + 0.5, yref: "paper", y0: 0, layer: "below" };
      return [{ ...stretch, y1: 1, opacity: 0.09 }, { ...stretch, y1: 0.018 }];
    });
    for (const element of this.root.querySelectorAll("[data-profile]")) {
      await initwatchPlot(element, profiles[element.dataset.profile], { identity: this.identity, shapes });
    }
  }

  drawHeat({ steps, spans, figure }, step) {
    const x = this.indexOf(step, steps);
    const above = { yref: "paper", ysizemode: "pixel", yanchor: 1, y0: 1, y1: 7, line: { width: 0 } };
    const cursor = { type: "rect", x0: x - 0.5, x1: x + 0.5, fillcolor: getComputedStyle(this.root).color, ...above };
    const bar = { ...this.highlight, xref: "paper", xsizemode: "pixel", xanchor: 0, x0: -7, x1: -2 };
    const bars = (spans[this.selected?.key] ?? []).map(([first, last]) => ({ ...bar, y0: first - 0.5, y1: last + 0.5 }));
    return initwatchPlot(this.parts.heat, figure, {
      identity: this.identity,
      shapes: steps.length ? [cursor, ...bars] : [],
      events: { click: ({ points }) => this.choose({ step: parseInt(points[0].x) }) },
    });
  }
};
