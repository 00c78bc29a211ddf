// Shows the panels that are unfolded, and the details of one item. Item 0 is the model.
// Only a panel's markup, which is already escaped, is ever parsed; all else is set as text.
"use strict";

const { gap, items } = JSON.parse(document.getElementById("data").textContent);
const [main, canvas, aside] = ["main", "main > svg", "aside"].map((selector) => document.querySelector(selector));
const MARGIN = 20;

let selected = 0;
let zoom = 1;
let size = { x: 0, y: 0 };

function shape(tag, attributes = {}) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

function element(tag, ...content) {
  const made = document.createElement(tag);
  made.append(...content);
  return made;
}

function makeCard(panel) {
  const card = shape("g");
  card.innerHTML = panel.markup;
  card.querySelectorAll(".node").forEach((box, position) => {
    const item = items[panel.boxes[position]];
    item.box = box;
    box.dataset.index = panel.boxes[position];
    box.setAttribute("tabindex", 0);
    box.setAttribute("role", "button");
    box.setAttribute("aria-label", item.name);
  });
  return card;
}

function beam(box, card) {
  const [right, bend, middle] = [box.x + box.width, card.x - gap.x, card.x - gap.x / 2];
  const [top, bottom] = [box.y + 6, box.y + box.height - 6];
  const [wideTop, wideBottom] = [card.y + 10, card.y + card.height - 10];
  const d = `M${right},${top}H${bend}C${middle},${top} ${middle},${wideTop} ${card.x},${wideTop}V${wideBottom}
    C${middle},${wideBottom} ${middle},${bottom} ${bend},${bottom}H${right}Z`;
  return shape("path", { class: "beam", d });
}

// A column for each depth; a panel stands level with its box, or below the panel before it.
function arrange() {
  const [cards, beams] = [[], []];
  let anchors = items[0].panel ? [{ item: items[0], box: { y: 0, height: 0 } }] : [];
  let [left, bottom] = [MARGIN, 0];
  while (anchors.length) {
    const following = [];
    let [free, width] = [MARGIN, 0];
    for (const { item, box } of anchors.sort((a, b) => a.box.y - b.box.y)) {
      const { panel } = item;
      const y = Math.round(Math.max(free, box.y + (box.height - panel.size.y) / 2));
      panel.card ??= makeCard(panel);
      panel.card.setAttribute("transform", `translate(${left} ${y})`);
      cards.push(panel.card);
      if (item !== items[0]) beams.push(beam(box, { x: left, y, height: panel.size.y }));
      for (const child of panel.boxes.map((index) => items[index]).filter((each) => each.panel)) {
        child.box.classList.toggle("unfolded", child.unfolded);
        child.box.setAttribute("aria-expanded", child.unfolded);
        const [boxX, boxY, boxWidth, height] = child.frame;
        if (child.unfolded) following.push({ item: child, box: { x: left + boxX, y: y + boxY, width: boxWidth, height } });
      }
      [free, width] = [y + panel.size.y + gap.y, Math.max(width, panel.size.x)];
    }
    [anchors, left, bottom] = [following, left + width + gap.x, Math.max(bottom, free - gap.y)];
  }
  canvas.replaceChildren(...beams, ...cards);
  size = { x: Math.max(left - gap.x, 0) + MARGIN, y: bottom + MARGIN };
  canvas.setAttribute("viewBox", `0 0 ${size.x} ${size.y}`);
  setZoom(zoom);
}

function setZoom(wanted) {
  const before = zoom;
  const [x, y] = [main.scrollLeft + main.clientWidth / 2, main.scrollTop + main.clientHeight / 2];
  zoom = Math.min(Math.max(wanted, 0.1), 3);
  canvas.setAttribute("width", Math.floor(size.x * zoom));
  canvas.setAttribute("height", Math.floor(size.y * zoom));
  main.scrollTo((x * zoom) / before - main.clientWidth / 2, (y * zoom) / before - main.clientHeight / 2);
}

function problem({ severity, text }, index) {
  const made = element(index === selected ? "p" : "button", text);
  made.className = `diagnostic ${severity}`;
  made.addEventListener("click", () => reveal(index));
  return made;
}

function table([heading, rows]) {
  const lines = rows.map((row) => element("tr", ...row.map((cell) => element("td", cell))));
  return element("section", element("h3", heading), element("table", ...lines));
}

function holds(outer, inner) {
  return inner === outer || (inner !== 0 && holds(outer, items[inner].parent));
}

function select(index) {
  items[selected].box?.classList.remove("selected");
  selected = index;
  const item = items[index];
  item.box?.classList.add("selected");
  const within = (each, at) => (each.diagnostics && holds(index, at) ? each.diagnostics.map((d) => problem(d, at)) : []);
  aside.replaceChildren(
    element("h2", item.name),
    ...[item.about, item.doc].filter(Boolean).map((line) => element("p", line)),
    ...items.flatMap(within),
    ...Object.entries(item.tables ?? {}).map(table),
  );
}

function reveal(index) {
  for (let at = index; at !== 0; at = items[at].parent) items[items[at].parent].unfolded = true;
  arrange();
  select(index);
  const box = items[index].box?.getBoundingClientRect();
  if (box) centre(box);
}

// scrollIntoView would scroll a notebook around this page as well.
function centre(box) {
  const view = main.getBoundingClientRect();
  main.scrollBy(box.x + box.width / 2 - view.x - view.width / 2, box.y + box.height / 2 - view.y - view.height / 2);
}

// Sideways as far as its box stays in sight, and downwards only if other panels have pushed it out of sight.
function bringIntoView(item) {
  const [view, box, card] = [main, item.box, item.panel.card].map((each) => each.getBoundingClientRect());
  const across = Math.min(card.right + MARGIN - view.right, box.left - view.left - MARGIN);
  const down = Math.min(card.bottom + MARGIN - view.bottom, card.top - view.top - MARGIN);
  main.scrollBy(Math.max(0, across), card.top > view.bottom - 3 * MARGIN ? down : 0);
}

// A click unfolds a block. Reading its details does not fold it again: that takes its toggle, or a second click.
function activate(event) {
  const index = Number(event.target.closest(".node")?.dataset.index ?? 0);
  const item = items[index];
  if (index !== 0 && item.panel) {
    item.unfolded = !item.unfolded || !(index === selected || event.target.closest(".toggle"));
    arrange();
    item.box.focus({ preventScroll: true });
    if (item.unfolded) bringIntoView(item);
  }
  select(index);
}

function findNext(words) {
  const wanted = words.trim().toLowerCase();
  const fits = (item) => wanted && item.about && `${item.name} ${item.about}`.toLowerCase().includes(wanted);
  const matches = items.flatMap((item, index) => (fits(item) ? [index] : []));
  const next = (matches.indexOf(selected) + 1) % matches.length;
  document.getElementById("found").value = matches.length ? `${next + 1} of ${matches.length}` : "none";
  if (matches.length) reveal(matches[next]);
}

const buttons = {
  "zoom-in": () => setZoom(zoom * 1.25),
  "zoom-out": () => setZoom(zoom / 1.25),
  fit: () => setZoom(Math.min(1, main.clientWidth / size.x, main.clientHeight / size.y)),
  fold: () => {
    for (const item of items.slice(1)) item.unfolded = false;
    reveal(0);
  },
};
for (const [id, action] of Object.entries(buttons)) document.getElementById(id).addEventListener("click", action);

document.getElementById("find").addEventListener("keydown", (event) => {
  if (event.key === "Enter") findNext(event.target.value);
});
main.addEventListener("click", activate);
canvas.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" && event.key !== " ") return;
  event.preventDefault();
  activate(event);
});

reveal(0);
// As wide as the window, but never so small that it cannot be read.
setZoom(Math.max(0.75, Math.min(1, (main.clientWidth - MARGIN) / size.x)));
main.scrollTo(0, 0);
const firstError = canvas.querySelector(".node.error");
if (firstError) centre(firstError.getBoundingClientRect());
