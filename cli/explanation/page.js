// All text from the model goes through append() or textContent, so it is never read as HTML.
"use strict";

const ROW = 40, BOX = 112, LANE = 60, GUTTER = 44;
const FIRST_ROWS = 12; // A long list starts with this many rows, and grows on request.
const KNOWN_COLOURS = {
  Simd: "#0b62d6", OpenCL: "#12805c", CPU: "#b85c00", Reference: "#a3317d", runtime: "#5b6570",
};
const OTHER_COLOURS = ["#6b46c1", "#0f7b8a", "#7a6a00", "#8c4a2f"];

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("report").textContent);
const parts = report.partitions;
const used = new Set(parts.map((part) => part.provider));
const lanes = [...new Set([...report.providers, ...used])].filter((name) => used.has(name));
const wasRun = report.input_shapes !== null;
const partitionOfNode = new Map(parts.flatMap((part) => part.nodes.map((node) => [label(node), part])));

function label(node) { return `${node.op_type} ${node.name}`; }
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const shortName = (provider) => provider.replace(/ExecutionProvider$/, "");
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const time = (seconds) => seconds === null ? "" : `${(seconds * 1e3).toFixed(seconds < 1e-3 ? 3 : 2)} ms`;
const weight = (part) => wasRun ? part.seconds ?? 0 : part.nodes.length;

function bytes(count) {
  const step = Math.min(3, Math.floor(Math.log10(Math.max(count, 1)) / 3));
  return step ? `${(count / 1000 ** step).toFixed(1)} ${"kMG"[step - 1]}B` : `${count} B`;
}

function countByKind(nodes) {
  const groups = [...Map.groupBy(nodes, (node) => node.op_type)];
  groups.sort((a, b) => b[1].length - a[1].length);
  return groups.map(([kind, group]) => `${group.length} ${kind}`).join(", ");
}

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function coloured(element, provider) {
  const name = shortName(provider);
  const other = OTHER_COLOURS[report.providers.indexOf(provider) % OTHER_COLOURS.length];
  element.style.setProperty("--colour", Object.hasOwn(KNOWN_COLOURS, name) ? KNOWN_COLOURS[name] : other);
  return element;
}

const chip = (provider, text = shortName(provider)) => coloured(make("span", "chip", text), provider);

function bar(provider, share) {
  const filled = make("i", "");
  filled.style.width = `${100 * (share || 0)}%`;
  return coloured(make("span", "bar", filled), provider);
}

function link(number) {
  const button = make("button", "link", String(number));
  button.onclick = () => choose(number, true);
  return button;
}

/** A list that grows on request, so that thousands of items cost nothing until they are wanted. */
function paged(items, container, render) {
  const more = make("button", "link more");
  let shown = 0;
  more.onclick = () => {
    const next = items.slice(shown, shown ? shown + 40 * FIRST_ROWS : FIRST_ROWS);
    container.append(...next.map(render));
    shown += next.length;
    more.textContent = `Show more (${items.length - shown} left)`;
    more.hidden = shown === items.length;
  };
  more.onclick();
  return make("div", "", container, more);
}

/** A header that starts with "#" marks a column of numbers. */
function table(headers, items, cells) {
  const row = (tag, values) => make("tr", "", ...values.map(
    (value, column) => make(tag, headers[column].startsWith("#") ? "number" : "", value)));
  const head = row("th", headers.map((header) => header.replace("#", "")));
  return paged(items, make("table", "", head), (item) => row("td", cells(item)));
}

function showSummary() {
  document.title = `${report.model}: Mortise`;
  byId("model").textContent = report.model;
  const nodes = sum(parts.map((part) => part.nodes.length));
  const seconds = sum(parts.map((part) => part.seconds ?? 0));
  const shapes = Object.entries(report.input_shapes ?? {}).map(([name, shape]) => `${name} [${shape}]`);
  byId("summary").textContent = [
    `${counted(nodes, "node")} in ${counted(parts.length, "partition")}.`,
    report.folded.length ? `${report.folded.length} more were folded into constants while loading.` : "",
    wasRun ? `Kernels take ${time(seconds)} on ${shapes.join(", ") || "no input"}.` : "The model was not run.",
  ].join(" ");
  const headers = ["provider", "#partitions", "#nodes", "", ...(wasRun ? ["#time", ""] : [])];
  byId("shares").append(table(headers, lanes, (provider) => {
    const own = parts.filter((part) => part.provider === provider);
    const count = sum(own.map((part) => part.nodes.length));
    const spent = sum(own.map((part) => part.seconds ?? 0));
    const timed = wasRun ? [time(spent), bar(provider, spent / seconds)] : [];
    return [chip(provider), own.length, count, bar(provider, count / nodes), ...timed];
  }));
}

function showReasons() {
  byId("reasons").append(report.reasons.length ? paged(report.reasons, make("div", ""), (x) => make(
    "details", "",
    make("summary", "", chip(x.left_out_by), ` left ${counted(x.nodes.length, "node")} to `,
      chip(x.run_by), `: ${x.reason}`),
    table(["operator", "node", "#partition"], x.nodes,
      (node) => [node.op_type, node.name, link(partitionOfNode.get(label(node)).number)]),
  )) : "No provider declined a node.");
}

const copyTable = (copies) => table(["value", "why", "#partition", "#size"], copies,
  (x) => [x.value, x.reason, x.partition === null ? "" : link(x.partition), x.nbytes === null ? "" : bytes(x.nbytes)]);

function showCopies() {
  const planned = report.edges.filter((edge) => edge.kind === "copied");
  const copies = wasRun
    ? report.copies.toSorted((a, b) => b.nbytes - a.nbytes)
    : planned.map((edge) => ({ ...edge, partition: edge.target, nbytes: null }));
  const total = wasRun ? `${bytes(sum(copies.map((x) => x.nbytes)))} in one run.` : "Sizes are known only in a run.";
  byId("copies").append(...(copies.length ? [make("p", "", total), copyTable(copies)] : [wasRun ? "Nothing is copied." : "No value is copied between partitions."]));
}

const left = (part) => GUTTER + LANE * lanes.indexOf(part.provider);

/** Neighbours are joined directly. Longer edges bow out to the left, clear of the boxes between. */
function curve(source, target) {
  const [top, bottom] = [source, target].map((part) => ROW * (part.number + 0.5));
  const [from, to] = [left(source), left(target)];
  if (target.number === source.number + 1) {
    const middle = (top + bottom) / 2;
    return `M${from + BOX / 2},${top + 9} C${from + BOX / 2},${middle} ${to + BOX / 2},${middle} ${to + BOX / 2},${bottom - 9}`;
  }
  const out = Math.max(2, GUTTER - 10 * Math.log2(target.number - source.number) - 4);
  const bend = `Q${out},${top} ${out},${top + ROW / 2} V${bottom - ROW / 2} Q${out},${bottom} ${GUTTER},${bottom}`;
  return `M${from},${top} H${GUTTER} ${bend} H${to}`;
}

const rows = [], paths = [];

function showGraph() {
  const width = GUTTER + LANE * (lanes.length - 1) + BOX;
  for (const [name, pixels] of Object.entries({ row: ROW, box: BOX, lanes: width })) {
    byId("graph").style.setProperty(`--${name}`, `${pixels}px`);
  }
  const heaviest = parts.reduce((most, part) => Math.max(most, weight(part)), 0);
  for (const part of parts) {
    const box = chip(part.provider, `${part.number} ${shortName(part.provider)}`);
    box.style.marginLeft = `${left(part)}px`;
    const place = part.body === null ? "" : `in ${part.parent}'s ${part.body}: `;
    const row = make("button", "row", make("span", "lanes", box),
      make("span", "operators", make("span", "quiet", place), countByKind(part.nodes)),
      make("span", "number", time(part.seconds)), bar(part.provider, weight(part) / heaviest));
    const slice = coloured(make("i", ""), part.provider);
    slice.style.flexGrow = 1000 * weight(part) / heaviest;
    row.onclick = () => choose(part.number, false);
    slice.onclick = () => choose(part.number, true);
    rows.push(row);
    byId("rows").append(row);
    byId("overview").append(slice);
  }
  const svg = byId("edges");
  svg.setAttribute("width", width);
  svg.setAttribute("height", ROW * parts.length);
  for (const edges of Map.groupBy(report.edges, (x) => `${x.source} ${x.target}`).values()) {
    const path = document.createElementNS(svg.namespaceURI, "path");
    path.setAttribute("d", curve(parts[edges[0].source], parts[edges[0].target]));
    path.classList.toggle("copied", edges.some((edge) => edge.kind === "copied"));
    paths.push([path, edges[0]]);
    svg.append(path);
  }
}

const query = () => byId("search").value.trim().toLowerCase();
const matching = (part) => part.nodes.filter((node) => label(node).toLowerCase().includes(query()));

function choose(number, scroll) {
  const part = parts[number];
  const touches = (edge) => edge.source === number || edge.target === number;
  rows.forEach((row, other) => row.setAttribute("aria-current", other === number));
  paths.forEach(([path, edge]) => path.classList.toggle("chosen", touches(edge)));
  if (scroll) {
    byId("graph").scrollIntoView({ block: "nearest" });
    byId("graph").scrollTop = ROW * number - byId("graph").clientHeight / 2;
  }
  const section = (title, items, render) => items.length ? [make("h3", "", title), render(items)] : [];
  const why = (node) => Object.entries(node.reasons).map(([by, reason]) => make("p", "quiet", `${shortName(by)}: ${reason}`));
  const found = matching(part);
  byId("details").replaceChildren(
    make("h3", "", chip(part.provider), ` Partition ${number}: ${counted(part.nodes.length, "node")}`,
      part.seconds === null ? "" : `, ${time(part.seconds)}`),
    ...section(query() && found.length ? "Matching nodes" : "Nodes", found.length ? found : part.nodes,
      (nodes) => table(["operator", "name"], nodes,
        (node) => [node.op_type, make("div", "", node.name, ...why(node))])),
    ...section("Values in and out", report.edges.filter(touches),
      (edges) => table(["value", "#from", "#to", "how"], edges,
        (x) => [x.value, link(x.source), link(x.target), make("span", x.kind, `${x.kind}: ${x.reason}`)])),
    ...section("Copies", report.copies.filter((copy) => copy.partition === number), copyTable),
    ...section("Kernels, slowest first", part.kernels.toSorted((a, b) => b.seconds - a.seconds),
      (kernels) => table(["kernel", "nodes", "#time"], kernels,
        (x) => [x.kernel, x.nodes.slice(0, 4).join(", ") + (x.nodes.length > 4 ? ", ..." : ""), time(x.seconds)])),
  );
  byId("details").scrollTop = 0;
}

byId("search").oninput = () => {
  const counts = parts.map((part) => matching(part).length);
  rows.forEach((row, number) => row.classList.toggle("unmatched", !counts[number]));
  const where = counted(counts.filter(Boolean).length, "partition");
  byId("matches").textContent = query() ? `${counted(sum(counts), "node")} in ${where}` : "";
  if (query() && sum(counts)) choose(counts.findIndex(Boolean), true);
};

showSummary();
showReasons();
showGraph();
showCopies();
if (parts.length) choose(0, false);
