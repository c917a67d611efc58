// A chart of one of a node's figures over time, with a line for each direction.
import { h, quiet, svg, way } from "../dom.js";
import { language, number, t, utc } from "../words.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [360, 150, 46, 354, 10, 128];

export function chart(title, samples, figure) {
  const known = samples.filter((sample) => sample[figure] != null);
  const caption = h("figcaption", title);
  if (!known.length) return h("figure.card", caption, quiet(t("Nothing has been measured in this time.")));
  const [start, end] = [samples[0], samples.at(-1)].map(({ at }) => new Date(at));
  const peak = Math.max(...known.map((sample) => sample[figure]), 1);
  const step = 10 ** Math.floor(Math.log10(peak));
  const ceiling = Math.ceil(peak / step) * step;
  const x = ({ at }) => LEFT + ((new Date(at) - start) / (end - start || 1)) * (RIGHT - LEFT);
  const y = (value) => BOTTOM - (value / ceiling) * (BOTTOM - TOP);
  const label = (left, top, anchor, text) => svg("text", { x: left, y: top, "text-anchor": anchor }, text);
  const clock = (moment) => utc(moment).slice(end - start > 43_200_000 ? 5 : 11).replace(/:\d\d /, " ");

  // A time with no figure is a gap in the line, and a lone figure is a dot.
  const line = (direction) => {
    const own = samples.filter((sample) => sample.direction === direction);
    const steps = own.map((sample, at) => (sample[figure] == null ? "" : `${own[at - 1]?.[figure] == null ? "M" : "L"}${x(sample)} ${y(sample[figure])}h0`));
    return svg("path", { class: direction, d: steps.join("") });
  };
  const grid = [0, ceiling / 2, ceiling].map((value) => [
    svg("line", { x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) }),
    label(LEFT - 6, y(value) + 4, "end", value.toLocaleString(language, { notation: "compact" })),
  ]);
  const legend = (direction) => h(`span.key.${direction}`, way(direction), " ", h("strong", number(known.findLast((sample) => sample.direction === direction)?.[figure]) ?? "–"));
  return h(
    "figure.card",
    caption,
    svg(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
      grid,
      label(LEFT, HEIGHT - 4, "start", clock(start)),
      label(RIGHT, HEIGHT - 4, "end", clock(end)),
      line("down"),
      line("up"),
    ),
    quiet(legend("up"), legend("down")),
  );
}
