// Sorts and filters a table that Python wrote. Rows have a `data-key`. Cells with `data-text` are searched, and a
// cell's `data-value` (a number) or `data-order` (a text) stands in for it in sorting.
globalThis.InitwatchTable = class {
  rowLimit = 100;
  rows = new Map();

  /** `root` holds the markup of `markup.table_frame_html`. `onChange` is given the user's new `filter` or `sort`. */
  constructor(root, onChange) {
    this.input = root.querySelector("input[type=search]");
    this.scroller = root.querySelector(".iw-table");
    this.count = root.querySelector("output");
    this.input.addEventListener("input", () => onChange({ filter: this.input.value }));
    this.scroller.addEventListener("scroll", () => this.scrolled(this.scroller));
    this.scroller.addEventListener("click", ({ target }) => {
      const title = target.dataset.sort;
      if (title) onChange({ sort: this.sort === title ? `-${title}` : title });
    });
    this.setContent(this.scroller.innerHTML);
  }

  /** Takes new HTML. What did not change keeps its elements, so that a click on a live table is not lost. */
  setContent(html) {
    if (html === this.html) return;
    const incoming = Object.assign(document.createElement("template"), { innerHTML: (this.html = html) });
    const table = incoming.content.querySelector("table");
    if (!table) return;
    const known = this.rows;
    this.rows = new Map([...table.tBodies[0].rows].map((row) => [row.outerHTML, known.get(row.outerHTML) ?? row]));
    table.tBodies[0].replaceChildren();
    if (table.tHead.textContent !== this.table?.tHead.textContent) this.scroller.replaceChildren((this.table = table));
  }

  /** `sort` is a heading, after a minus for descending. In `filter`, each word must match, and * stands for anything. */
  arrange(filter = "", sort = "") {
    if (!this.table) return;
    if (this.input.value !== filter) this.input.value = filter;
    this.sort = sort;
    const words = filter.toLowerCase().split(/\s+/);
    const matching = [...this.rows.values()].filter((row) => {
      const cells = [...row.querySelectorAll("[data-text]")];
      const texts = cells.map((cell) => (cell.dataset.text || cell.textContent).toLowerCase());
      return words.every((word) => texts.some((text) => this.matches(text, word)));
    });
    const [found, all] = [matching.length, this.rows.size];
    this.count.value = found === all ? "" : found ? `${found} of ${all}` : `Nothing matches “${filter.trim()}”.`;
    this.ordered = this.sorted(matching, sort);
    this.fill();
  }

  matches(text, word) {
    let from = 0;
    return word.split("*").every((piece) => {
      const at = text.indexOf(piece, from);
      from = at + piece.length;
      return at >= 0;
    });
  }

  sorted(rows, sort) {
    const sign = sort.startsWith("-") ? -1 : 1;
    const headings = [...this.table.tHead.rows[0].cells];
    const column = headings.findIndex((heading) => heading.textContent === sort.replace(/^-/, ""));
    headings.forEach((heading, i) => (heading.ariaSort = i !== column ? null : sign > 0 ? "ascending" : "descending"));
    if (column < 0) return rows;
    const collator = new Intl.Collator("en", { numeric: true });
    const text = (cell) => cell.dataset.order ?? cell.textContent;
    const compare = (a, b) => (a.dataset.value ? a.dataset.value - b.dataset.value || 0 : collator.compare(text(a), text(b)));
    return rows.sort((first, second) => {
      const [a, b] = [first.cells[column], second.cells[column]];
      return !a.textContent - !b.textContent || sign * compare(a, b); // blanks last, either way
    });
  }

  fill() {
    const [body, shown] = [this.table.tBodies[0], this.ordered.slice(0, this.rowLimit)];
    if (shown.length === body.rows.length && shown.every((row, i) => row === body.rows[i])) return;
    const focused = body.contains(document.activeElement) ? document.activeElement : undefined;
    const key = focused?.closest("tr").dataset.key;
    body.replaceChildren(...shown);
    if (focused) this.row(key)?.querySelector(focused.type ? `[type=${focused.type}]` : "a").focus({ preventScroll: true });
  }

  row(key) {
    return this.ordered?.find((row) => row.dataset.key === key);
  }

  /** Scrolls the table, and not the page, to a row. */
  reveal(key) {
    const row = this.row(key);
    if (!row) return;
    this.rowLimit = Math.max(this.rowLimit, 2 * this.ordered.indexOf(row));
    this.fill();
    const [box, view] = [row.getBoundingClientRect(), this.scroller.getBoundingClientRect()];
    const isHidden = box.top < view.top + this.table.tHead.offsetHeight || box.bottom > view.bottom;
    if (isHidden) this.scroller.scrollTop += box.top - view.top - view.height / 2;
  }

  /** Laying out thousands of rows would take longer than all the charts, so they are added as the user scrolls. */
  scrolled({ scrollTop, scrollHeight, clientHeight }) {
    if (scrollTop + 2 * clientHeight < scrollHeight || !(this.rowLimit < this.ordered?.length)) return;
    this.rowLimit *= 2;
    this.fill();
  }
};
