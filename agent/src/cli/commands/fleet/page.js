// Draws the page of `devagent fleet` from the JSON in its element `data`.
"use strict";

const STATES = ["faulty", "down", "unreadable", "silent", "straggling", "odd", "degraded", "cordoned", "well"];
const ROWS_AT_ONCE = 200;
const LARGE_FLEET = 1000;

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const remarks = new Map(Object.entries(data.remarks));
const wanted = new Set(STATES);
let rows = ROWS_AT_ONCE;
let picked = null;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const groups = [...data.groups, { summary: "No report", nodes: data.without_report }].map((group) => {
  const title = group.product ? `${group.summary} (${group.product})` : group.summary;
  const stages = (group.versions ?? []).map(({ versions, nodes }) => {
    return `${nodes.length} with ${Object.entries(versions).map((pair) => pair.join(" ")).join(", ")}`;
  });
  const nodes = group.nodes.map((name) => {
    const lines = remarks.get(name) ?? [];
    const states = lines.length ? lines.map(([state]) => state) : ["well"];
    return { name, lines, states, words: [name, title, ...lines.flat()].join(" ").toLowerCase() };
  });
  return { title: [title, ...stages].join("; "), nodes };
});
const all = groups.flatMap((group) => group.nodes);

function pick(node) {
  picked = node;
  drawDetails();
  byId("listed").scrollIntoView({ block: "nearest" });
}

function drawMap(title, nodes, total) {
  const map = element("div", all.length > LARGE_FLEET ? "map large" : "map");
  for (const node of nodes) {
    const cell = map.appendChild(element("i", node.states[0]));
    cell.title = `${node.name}: ${node.states[0]}`;
    cell.onclick = () => pick(node);
  }
  const count = nodes.length === total ? total : `${nodes.length} of ${total}`;
  return element("div", "", element("h2", "", title, element("span", "", ` · ${count}`)), map);
}

function passesFilter() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  return (node) => node.states.some((state) => wanted.has(state)) && words.every((word) => node.words.includes(word));
}

function drawDetails() {
  const gravity = (node) => STATES.indexOf(node.states[0]);
  const unwell = all.filter(passesFilter()).filter((node) => node.lines.length);
  unwell.sort((a, b) => gravity(a) - gravity(b));
  const line = ([state, text]) => element("div", "", element("span", `mark ${state}`), text);
  const lines = (node) => (node.lines.length ? node.lines : [["well", "like most of its group"]]).map(line);
  const row = (node) => element("tr", "", element("td", "", node.name), element("td", "", ...lines(node)));
  const shown = [picked, ...unwell.filter((node) => node !== picked)].filter(Boolean);
  byId("details").replaceChildren(...shown.slice(0, rows).map(row));
  byId("listed").textContent = `Nodes that need a look: ${unwell.length}`;
  byId("more").hidden = shown.length <= rows;
}

function draw() {
  const passes = passesFilter();
  const maps = document.createDocumentFragment();
  for (const group of groups) {
    const nodes = group.nodes.filter(passes);
    if (nodes.length) maps.append(drawMap(group.title, nodes, group.nodes.length));
  }
  byId("maps").replaceChildren(maps.childElementCount ? maps : element("p", "quiet", "No node matches."));
  drawNetwork(passes);
  picked = null;
  rows = ROWS_AT_ONCE;
  drawDetails();
}

for (const state of STATES) {
  const count = all.filter((node) => node.states.includes(state)).length;
  const box = Object.assign(element("input", ""), { type: "checkbox", checked: true });
  box.onchange = () => {
    wanted[box.checked ? "add" : "delete"](state);
    draw();
  };
  if (count) byId("controls").append(element("label", "", box, element("span", `mark ${state}`), `${count} ${state}`));
}
byId("headline").textContent = data.headline;
byId("made").textContent = `Made at ${data.time}.` + (data.skipped ? ` Lines passed over: ${data.skipped}.` : "");
byId("filter").oninput = draw;
byId("more").onclick = () => {
  rows += ROWS_AT_ONCE;
  drawDetails();
};
draw();
