// Draws each view's front, and the machine that is chosen. Users' names only ever become text nodes.
const HUES = ["#1f6fb2", "#6fa6d1", "#e0a458", "#5fae8f", "#a58bc9", "#d9857b", "#b9c1cb"];
const PLOT = { left: 66, right: 545, top: 8, bottom: 352 }; // Within the viewBox of svg.front.
const MARGIN = 1.06; // The factor by which an axis reaches past its values.

function metric(value, unit) {
  const power = Math.max(-4, Math.min(4, Math.floor(Math.log10(value || 1) / 3)));
  return `${Number((value / 1000 ** power).toPrecision(3))} ${"pnµm kMGT"[power + 4].trim()}${unit}`;
}

const plain = (value) => Number(value.toPrecision(3)).toLocaleString("en");
const SAY = {
  time: (value) => metric(value, "s"),
  energy: (value) => metric(value, "J"),
  area: (value) => `${plain(value)} mm²`,
  cost: (value) => `$${plain(value)}`,
};

function add(parent, tag, attributes = {}, text = "") {
  const child = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  child.textContent = text;
  return parent.appendChild(child);
}

// A logarithmic axis, with the roundest ticks whose labels have room.
function axis(values, start, end) {
  const low = Math.max(Math.min(...values), 1e-30) / MARGIN;
  const high = Math.max(...values, 1e-30) * MARGIN;
  const at = (value) => start + ((end - start) * Math.log(Math.max(value, low) / low)) / Math.log(high / low);
  const fine = Array.from({ length: 90 }, (_, step) => 1 + step / 10);
  const ticks = [];
  for (const digits of [[1], [2, 5], [3, 1.5, 7, 4, 6, 8], fine]) {
    if (ticks.length >= 4) break;
    for (let power = Math.floor(Math.log10(low)); power <= Math.log10(high); power++) {
      for (const tick of digits.map((digit) => digit * 10 ** power)) {
        const hasRoom = ticks.every((other) => Math.abs(at(other) - at(tick)) > Math.abs(end - start) / 7);
        if (low <= tick && tick <= high && hasRoom) ticks.push(tick);
      }
    }
  }
  return { at, ticks };
}

function drawFront(article, view) {
  const [up, across] = [".up", ".across"].map((name) => article.querySelector(name).value);
  const svg = article.querySelector("svg.front");
  const x = axis(view.dots.map((dot) => dot[across]), PLOT.left, PLOT.right);
  const y = axis(view.dots.map((dot) => dot[up]), PLOT.bottom, PLOT.top);
  svg.replaceChildren();
  for (const tick of x.ticks) {
    add(svg, "path", { class: "grid", d: `M${x.at(tick)} ${PLOT.top}V${PLOT.bottom}` });
    add(svg, "text", { x: x.at(tick), y: PLOT.bottom + 18, "text-anchor": "middle" }, SAY[across](tick));
  }
  for (const tick of y.ticks) {
    add(svg, "path", { class: "grid", d: `M${PLOT.left} ${y.at(tick)}H${PLOT.right}` });
    add(svg, "text", { x: PLOT.left - 6, y: y.at(tick) + 4, "text-anchor": "end" }, SAY[up](tick));
  }
  const members = new Set(view.fronts[`${up} ${across}`] ?? view.fronts[`${across} ${up}`] ?? []);
  const front = view.dots.filter((dot) => members.has(dot.machine)).sort((a, b) => a[across] - b[across]);
  const stairs = front.map((dot, place) => `${place ? "H" : "M"}${x.at(dot[across])}${place ? "V" : " "}${y.at(dot[up])}`);
  const drawDot = (dot, r, fill) => {
    const circle = add(svg, "circle", { cx: x.at(dot[across]), cy: y.at(dot[up]), r, fill, "data-machine": dot.machine });
    const values = sweep.machines[dot.machine].values.map((value, field) => `${sweep.keys[field]} = ${value}`);
    add(circle, "title", {}, [...values, `${SAY[up](dot[up])}, ${SAY[across](dot[across])}`].join("\n"));
  };
  for (const dot of view.dots) if (!members.has(dot.machine)) drawDot(dot, 3, "#b9c1cbb0");
  add(svg, "path", { d: stairs.join(""), fill: "none", stroke: "#1f6fb2", "stroke-width": 1.5, "pointer-events": "none" });
  for (const dot of front) drawDot(dot, 4.5, "#1f6fb2");
}

function addRow(table, heading, ...cells) {
  const row = add(table, "tr");
  add(row, "th", {}, heading);
  return cells.map((cell) => add(row, "td", { class: "number" }, cell));
}

function drawArea(card, machine) {
  const parts = Object.entries(machine.mm2_by_part).sort((a, b) => b[1] - a[1]);
  const bar = add(card, "div", { class: "parts" });
  const legend = add(card, "div", { class: "legend", style: "margin:4px 0 10px" });
  parts.forEach(([name, mm2], place) => {
    const colour = `background:${HUES[place % HUES.length]}`;
    add(bar, "span", { style: `flex:${mm2 / machine.area_mm2};${colour}` });
    const entry = add(legend, "span");
    add(entry, "i", { style: colour });
    entry.append(`${name} ${SAY.area(mm2)}`);
  });
}

function choose(article, number) {
  const machine = sweep.machines[number];
  const card = article.querySelector(".details");
  for (const each of article.querySelectorAll("[data-machine]")) {
    const isChosen = each.classList.toggle("chosen", each.dataset.machine === String(number));
    if (isChosen && each.tagName === "circle") each.parentNode.append(each); // In front of the others.
  }
  article.dataset.chosen = number;
  card.replaceChildren();
  add(add(card, "h3", {}, "The chosen machine: "), "a", { href: machine.file }, machine.file);
  const facts = add(add(card, "table"), "tbody");
  machine.values.forEach((value, field) => addRow(facts, sweep.keys[field], value));
  addRow(facts, "Power", `${plain(machine.static_watts)} W static, ${plain(machine.peak_watts)} W at peak`);
  addRow(facts, "Area and cost", `${SAY.area(machine.area_mm2)}, ${SAY.cost(machine.dollars)}`);
  drawArea(card, machine);
  const runs = add(add(card, "table"), "tbody");
  const commands = add(card, "details");
  commands.open = machine.runs.length === 1;
  add(commands, "summary", {}, "To see a plan, run in this folder");
  for (const run of machine.runs) {
    if (run.reason) {
      addRow(runs, run.name, "does not fit");
      continue;
    }
    const cells = addRow(runs, run.name, SAY.time(run.seconds), SAY.energy(run.joules), `limit: ${run.bottleneck}`, "");
    add(cells.at(-1), "a", { href: run.plan }, run.tuned ? "tuned plan" : "quick plan");
    add(commands, "code", {}, `${sweep.commands[run.name]} -t ${machine.file} --plan ${run.plan} --report plan.html`);
  }
}

document.querySelectorAll("article").forEach((article, place) => {
  const view = sweep.views[place];
  if (!view.dots.length) return;
  const redraw = () => {
    drawFront(article, view);
    choose(article, Number(article.dataset.chosen ?? view.dots[0].machine));
  };
  for (const select of article.querySelectorAll("select")) select.onchange = redraw;
  article.onclick = (event) => {
    const picked = event.target.closest("[data-machine]");
    if (!picked) return;
    choose(article, Number(picked.dataset.machine));
    article.querySelector(".details").scrollIntoView({ block: "nearest", behavior: "smooth" });
  };
  redraw();
});
