"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const config = { responsive: true, displayModeBar: false, showTips: false, doubleClick: "reset" };
const hovertemplate = `%{y:.4~r} ${data.unit}`;
const letterWidth = 8; // pixels, with some to spare
const leastLetters = 9; // as in "rank 1023"

async function unpackPlotly() {
  const packed = Uint8Array.from(atob(document.getElementById("plotly").textContent), (c) =>
    c.charCodeAt(0),
  );
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  const script = document.createElement("script");
  script.textContent = await new Response(stream).text();
  document.head.append(script);
}

// The timelines have the same scale, so that ranks can be compared by eye.
function layout(xaxis, headroom, more) {
  const ticks = { ticks: "outside", ticklen: 4, tickcolor: colour("line"), automargin: true };
  return {
    margin: { l: 62, r: 8, t: 26, b: 26 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 12 },
    hovermode: "x unified",
    // The areas are stacked by hand, so hiding one would mislabel the other.
    legend: {
      orientation: "h", traceorder: "normal", x: 1, xanchor: "right", y: 1, yanchor: "bottom",
      itemclick: false, itemdoubleclick: false,
    },
    xaxis: { ...ticks, ...xaxis },
    yaxis: { ...ticks, range: [0, data.top * headroom || 1], ticksuffix: ` ${data.unit}`, fixedrange: true },
    ...more,
  };
}

function note(x, y, text, more) {
  return { x, y, text, showarrow: false, yanchor: "bottom", font: { color: colour("alarm") }, ...more };
}

// The files of one job have similar names, so keep the part in which they differ.
function shortened(names, most) {
  const letters = names.map((name) => [...name]);
  const other = (index) => letters.some((name) => name[index] !== letters[0][index]);
  const shared = Math.max(letters[0].findIndex((_, index) => other(index)), 0);
  return letters.map((name) => {
    if (name.length <= most) return name.join("");
    const from = Math.max(Math.min(shared - (most >> 1), name.length - most), 0);
    const part = name.slice(from, from + most);
    if (from) part[0] = "…";
    if (from + most < name.length) part[most - 1] = "…";
    return part.join("");
  });
}

function drawRanks() {
  const { name, gpu, torch, other, held, marks } = data.ranks;
  const x = name.map((_, index) => index);
  const few = x.length <= 10;
  const room = (document.getElementById("ranks").clientWidth - 70) / letterWidth;
  const least = Math.min(Math.max(...[...name, ...gpu].map(({ length }) => length)), leastLetters);
  const step = Math.ceil((x.length * least) / Math.max(room, least));
  const ticks = x.filter((index) => index % step === 0);
  const most = Math.max(Math.floor((room * step) / x.length), least);
  const [upper, lower] = [name, gpu].map((labels) => shortened(labels, most));
  const ticktext = ticks.map((index) => `${upper[index]}<br>${lower[index]}`);
  const bar = (label, y, shade) => ({
    type: "bar", name: label, x, y, marker: { color: colour(shade) }, hovertemplate,
  });
  const heldMarks = {
    name: "held", x, y: held, mode: "markers",
    marker: { symbol: "line-ew", size: few ? 26 : 6, line: { width: 2, color: colour("held") } },
    text: name.map((label, index) => [label, gpu[index], ...marks[index]].join(", ")),
    hovertemplate: `${hovertemplate} (%{text})`,
  };
  const annotations = x
    .filter((index) => marks[index].length)
    .map((index) => {
      const top = Math.max(held[index], torch[index] + other[index]);
      return note(index, top, few ? marks[index].join("<br>") : "▼", { yshift: 2 });
    });
  return Plotly.newPlot(
    "ranks",
    [bar("PyTorch", torch, "torch"), bar("other libraries", other, "other"), heldMarks],
    layout(
      { tickvals: ticks, ticktext, tickangle: 0, zeroline: false, fixedrange: true },
      1.3,
      { barmode: "stack", bargap: few ? 0.45 : 0.15, annotations },
    ),
    config,
  );
}

function drawTimeline(element, timeline, end) {
  const { tick, time, torch, other, held, peak, failures, until, leaks, keptFrom } = timeline;
  // Extend the last totals to the process's last event on any GPU, and a little further to be seen.
  const x = [...time, until + end / 100];
  const series = (name, y, more) => ({ name, x, y: [...y, y.at(-1)], mode: "lines", hovertemplate, ...more });
  // Plotly stacks by x, which merges events that share a time; so stack here.
  const area = (name, y, own, shade, fill) =>
    series(name, y, {
      fill, fillcolor: colour(shade), line: { shape: "hv", width: 0.6, color: colour(shade) },
      customdata: [...own, own.at(-1)], hovertemplate: `%{customdata:.4~r} ${data.unit}`,
    });
  const live = torch.map((bytes, index) => bytes + other[index]);
  const peakMark = {
    name: "peak", x: [peak[0]], y: [peak[1]], mode: "markers", hoverinfo: "skip",
    marker: { symbol: "circle-open", size: 9, color: colour("held"), line: { width: 2 } },
  };
  const shapes = failures.map((at) => ({
    type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: 1,
    line: { color: colour("alarm"), width: 1.5, dash: "dot" },
  }));
  const annotations = failures.slice(-1).map((at) =>
    note(at, 1, "out of memory", { yref: "paper", yanchor: "top", xanchor: at > end / 2 ? "right" : "left" }),
  );
  if (keptFrom) {
    shapes.push({
      type: "rect", x0: 0, x1: keptFrom, yref: "paper", y0: 0, y1: 1, layer: "below",
      fillcolor: colour("line"), opacity: 0.5, line: { width: 0 },
    });
    annotations.push(note(0, 1, "outline only", { yref: "paper", yanchor: "top", xanchor: "left", font: {} }));
  }
  const growth = leaks.map((ends) => ({
    name: "growth", x: ends.map(([at]) => at), y: ends.map(([, bytes]) => bytes), hoverinfo: "skip",
    mode: "lines", line: { color: colour("alarm"), width: 2.5 },
  }));
  return Plotly.newPlot(
    element,
    [
      area("other libraries", live, other, "other", "tozeroy"),
      area("PyTorch", torch, torch, "torch", "tozeroy"),
      series("held", held, { line: { shape: "hv", width: 1.5, color: colour("held") } }),
      peakMark,
      ...growth,
    ],
    layout({ range: [0, end], ticksuffix: ` ${tick}`, zeroline: false }, 1.18, { shapes, annotations }),
    config,
  );
}

function zoomTogether(elements) {
  for (const element of elements) {
    element.on("plotly_relayout", () => {
      const range = element.layout.xaxis.range;
      for (const other of elements) {
        if (String(other.layout.xaxis.range) !== String(range)) {
          Plotly.update(other, {}, { "xaxis.range": [...range] });
        }
      }
    });
  }
}

// A click widens a bar and its callers to the whole graph. The bars' widths are shares of a row.
function zoomFlame(event) {
  const bar = event.target.closest(".flame button");
  if (!bar) return;
  const flame = bar.closest(".flame");
  for (const node of flame.querySelectorAll(".zoomed")) node.classList.remove("zoomed");
  for (let node = bar.parentElement; node.parentElement !== flame; node = node.parentElement) {
    node.classList.add("zoomed");
  }
  flame.nextElementSibling.textContent = bar.title;
}

async function main() {
  document.addEventListener("click", zoomFlame);
  await unpackPlotly();
  if (document.getElementById("ranks")) await drawRanks();
  const elements = [...document.querySelectorAll(".timeline")];
  // Snapshots without times count events, so they have an axis of their own.
  for (const unit of new Set(data.timelines.map(({ tick }) => tick))) {
    const alike = [...elements.keys()].filter((index) => data.timelines[index].tick === unit);
    const end = 1.02 * Math.max(1e-6, ...alike.map((index) => data.timelines[index].time.at(-1)));
    for (const index of alike) await drawTimeline(elements[index], data.timelines[index], end);
    zoomTogether(alike.map((index) => elements[index]));
  }
  document.getElementById("status").remove();
}

main();
