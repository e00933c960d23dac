// Starts the panels, figures and tables whose data is embedded in the page, as `page.py` packs it.
const unpack = (base64) => {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
};

const mountAll = async (packedPlotly) => {
  for (const root of document.querySelectorAll("[data-runs]")) {
    const choice = {};
    const table = new InitwatchTable(root, (change) => table.arrange(Object.assign(choice, change).filter, choice.sort));
    table.arrange();
  }
  // Once per page, with a notebook's own module loader hidden from it.
  await (globalThis.initwatchPlotly ??= unpack(packedPlotly).then((code) => new Function("define", "module", code)()));
  for (const root of document.querySelectorAll("[data-initwatch-views]")) {
    const packed = root.dataset.initwatchViews;
    if (!packed) continue; // another output's script got there first
    delete root.dataset.initwatchViews;
    const { figure, overview, timeline, steps, heat } = JSON.parse(await unpack(packed));
    const source = {
      overview: () => overview,
      timeline: () => timeline,
      step: (step) => steps.reduce((best, view) => (Math.abs(view.step - step) < Math.abs(best.step - step) ? view : best)),
      heat: (statistic) => heat[statistic],
    };
    const panel = figure ? { render: () => initwatchPlot(root, figure) } : new InitwatchPanel(root, source);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => panel.render());
    await panel.render();
  }
};
