// Draws each group of leaves as a grid with a row for each switch and a column for each node, and then the NVLink
// domains. It runs with page.js, whose `data`, `all`, `byId`, `element` and `pick` it uses.
"use strict";

const GRIDS_AT_ONCE = 12;
const LEGEND = " · a square is a cable, and a dot is an odd one";

// A row's `cell` gives the class and the words for one node.
function leafGrid(group, oddByNode) {
  const odd = group.nodes.flatMap((name) => oddByNode.get(name) ?? []);
  const strays = odd.map((cable) => ({ switch: cable.neighbour.switch, label: cable.label, without_cable: group.nodes }));
  const switches = new Map();
  for (const leaf of [...group.switches, ...strays]) if (!switches.has(leaf.switch)) switches.set(leaf.switch, leaf);

  const rows = [...switches.values()].map((leaf) => {
    const without = new Set(leaf.without_cable);
    const cell = (name) => {
      const cable = oddByNode.get(name)?.find((cable) => cable.neighbour.switch === leaf.switch);
      if (cable) return ["odd stray", `${cable.device} is on ${leaf.label}, and its fellows are on ${cable.usual_label}`];
      return without.has(name) ? ["absent", `no known cable to ${leaf.label}`] : ["well", `cabled to ${leaf.label}`];
    };
    return { label: leaf.label, cell };
  });
  return { title: group.name, names: group.nodes, rows, odd: odd.length };
}

function domainGrid(group) {
  return { title: group.domain, names: group.nodes, rows: [{ label: "NVLink", cell: () => ["well", "in this domain"] }], odd: 0 };
}

function describeGrid(grid) {
  const span = grid.names.length > 1 ? `${grid.names[0]} to ${grid.names.at(-1)}` : grid.names[0];
  const odd = grid.odd ? ` · ${grid.odd} odd ${grid.odd > 1 ? "cables" : "cable"}` : "";
  return `${span} · ${grid.names.length}${odd}`;
}

function drawGrid(grid, nodes, passes) {
  const rows = element("div", "grid");
  for (const row of grid.rows) {
    const cells = element("div", "cells");
    for (const name of grid.names) {
      const [className, words] = row.cell(name);
      const cell = cells.appendChild(element("b", passes(nodes.get(name)) ? className : `${className} faint`));
      cell.title = `${name}: ${words}`;
      cell.onclick = () => pick(nodes.get(name));
    }
    rows.append(Object.assign(element("span", "", row.label), { title: row.label }), cells);
  }
  return element("div", "", element("h3", "", describeGrid(grid), element("span", "", ` · ${grid.title}`)), rows);
}

// Every group has a tile, and those with odd cables are drawn first. A click on a tile brings its group to the top.
function drawSection(title, legend, everyGrid, nodes, passes) {
  const grids = everyGrid.filter((grid) => grid.names.some((name) => passes(nodes.get(name))));
  if (!grids.length) return "";
  let order = [...grids].sort((a, b) => b.odd - a.odd);
  let shown = GRIDS_AT_ONCE;

  const [tiles, drawn, more] = [element("div", "tiles"), element("div", ""), element("button", "", "Show more")];
  const redraw = () => {
    drawn.replaceChildren(...order.slice(0, shown).map((grid) => drawGrid(grid, nodes, passes)));
    more.hidden = shown >= order.length;
  };
  more.onclick = () => {
    shown += GRIDS_AT_ONCE;
    redraw();
  };
  for (const grid of grids.length > GRIDS_AT_ONCE ? grids : []) {
    const tile = tiles.appendChild(element("b", grid.odd ? "odd" : "well"));
    tile.title = describeGrid(grid);
    tile.onclick = () => {
      order = [grid, ...order.filter((other) => other !== grid)];
      redraw();
    };
  }
  redraw();

  const count = grids.length === everyGrid.length ? grids.length : `${grids.length} of ${everyGrid.length}`;
  return element("div", "", element("h2", "", title, element("span", "", ` · ${count}${legend}`)), tiles, drawn, more);
}

function drawNetwork(passes) {
  const nodes = new Map(all.map((node) => [node.name, node]));
  const oddByNode = new Map();
  for (const cable of data.network.miscabled) oddByNode.set(cable.node, [...(oddByNode.get(cable.node) ?? []), cable]);

  byId("network").replaceChildren(
    drawSection("Groups of leaves", LEGEND, data.network.leaves.map((group) => leafGrid(group, oddByNode)), nodes, passes),
    drawSection("NVLink domains", "", data.network.nvlink_domains.map(domainGrid), nodes, passes),
  );
}
