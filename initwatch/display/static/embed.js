// Starts the panels whose views are embedded in the page, as `page.py` packs them.
const unpack = (base64) => {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
};

const mountAll = async (packedPlotly) => {
  // Once per page, with a notebook's own module loader hidden from it.
  await (globalThis.initwatchPlotly ??= unpack(packedPlotly).then((code) => new Function("define", "module", code)()));
  for (const root of document.querySelectorAll("[data-initwatch-views]")) {
    const packed = root.dataset.initwatchViews;
    if (!packed) continue; // another output's script got there first
    delete root.dataset.initwatchViews;
    const views = JSON.parse(await unpack(packed));
    const panel = new InitwatchPanel(root, {
      step: async (step) => views.steps[step],
      heat: async (figure) => views.heat[figure],
    });
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => panel.redraw());
    await panel.show(views.overview);
  }
};
