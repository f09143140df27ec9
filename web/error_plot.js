// Draws the guard's findings: a bar for each block's worst error, against the budget. Names go in as text only.
const WIDTH = 440;
const HEIGHT = 78;
const [LEFT, TOP, BOTTOM] = [34, 16, 12];
const [WITHIN, MOVED] = ["#6aa86f", "#e0884a"];
const percent = (share) => `${Math.round(100 * share)}%`;

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function label(x, y, anchor, text) {
  return shape("text", { x, y, "text-anchor": anchor, "font-size": 10, fill: "currentColor" }, text);
}

export function errorPlot({ kind, budget, blocks }) {
  // One block far over the budget must not flatten the rest, so its bar is cut off.
  const most = Math.min(Math.max(budget, ...blocks.map(({ error }) => error)), 2 * budget);
  const floor = HEIGHT - BOTTOM;
  const y = (error) => floor - ((floor - TOP) * Math.min(error, most)) / most;
  const pitch = (WIDTH - LEFT) / blocks.length;
  const bars = blocks.map(({ name, error, moves, kept }, place) =>
    shape(
      "rect",
      {
        x: LEFT + (place + 0.1) * pitch,
        y: y(error),
        width: 0.8 * pitch,
        height: floor - y(error),
        fill: moves.length ? MOVED : WITHIN,
      },
      shape(
        "title",
        {},
        `${name}: ${error.toFixed(3)}`,
        kept === undefined ? "" : `, ${percent(kept)} kept`,
        moves.length ? `, moved to ${moves.at(-1)}` : "",
      ),
    ),
  );
  const dots = blocks.flatMap(({ kept }, place) => {
    if (kept === undefined) return [];
    return shape("circle", { cx: LEFT + (place + 0.5) * pitch, cy: y(kept * most), r: 2, fill: "currentColor" });
  });
  const legend = dots.length ? "dots: share kept, 0 to 100%" : "the dashed line is the budget";
  const level = { x1: LEFT, x2: WIDTH, y1: y(budget), y2: y(budget) };
  return shape(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, class: "thyme-error-plot", style: "flex: none; color: var(--input-text)" },
    label(LEFT, 10, "start", `Error of ${kind} by block; ${legend}`),
    ...bars,
    ...dots,
    shape("line", { ...level, stroke: "currentColor", "stroke-dasharray": "4 3" }),
    label(LEFT - 4, y(budget) + 3, "end", budget.toFixed(3)),
    label(LEFT - 4, floor, "end", "0"),
    label(LEFT, HEIGHT - 2, "start", blocks[0].name),
    label(WIDTH, HEIGHT - 2, "end", blocks.at(-1).name),
  );
}
