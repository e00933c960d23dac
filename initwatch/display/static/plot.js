// Draws a figure that Python made, in the colours of the page around it.
globalThis.initwatchPlot = async (element, { data, layout }, options = {}) => {
  const { identity = "", shapes = [], events = {} } = options;
  const { color, fontFamily } = getComputedStyle(element);
  let backdrop = element;
  while (backdrop && getComputedStyle(backdrop).backgroundColor === "rgba(0, 0, 0, 0)") backdrop = backdrop.parentElement;
  const background = backdrop ? getComputedStyle(backdrop).backgroundColor : "#fff"; // so a saved picture has one
  const isNew = !element.layout;
  const own = structuredClone(layout); // Plotly writes the user's zoom into the layout that it is given
  Object.assign(own, {
    font: { color, family: fontFamily, size: 12 },
    paper_bgcolor: background,
    plot_bgcolor: background,
    uirevision: `${identity} ${layout.uirevision}`, // a zoom lasts as long as this does
    shapes: [...(own.shapes ?? []), ...shapes],
  });
  const traces = data.map((own) => (own.meta === "currentColor" ? { ...own, line: { ...own.line, color } } : own));
  element.style.height = `${layout.height ?? 320}px`;
  const modeBarButtons = [["zoom2d", "pan2d", "autoScale2d", "toImage"]];
  const config = { displaylogo: false, typesetMath: false, doubleClick: "autosize", showTips: false, modeBarButtons };
  await Plotly.react(element, traces, own, config);
  if (!isNew) return;
  Object.entries(events).forEach(([name, listener]) => element.on(`plotly_${name}`, listener));
  new ResizeObserver(() => {
    if (![0, element.querySelector("svg").clientWidth].includes(element.offsetWidth)) Plotly.Plots.resize(element);
  }).observe(element);
};
