// The map of experts. The canvas is only as large as its viewport, and draws the part scrolled to.

const TIERS = { v: ["VRAM", "vram"], r: ["RAM", "ram"], d: ["Disk", "disk"] };
// In CSS pixels: the room for the axes' numbers, and a cell's bounds.
const [AXIS_LEFT, AXIS_TOP, MIN_ROW, MAX_CELL] = [24, 16, 4, 24];

let layers = [];
let chosen = null;
let zoom = 1;

function mapGeometry() {
  const columns = Math.max(...layers.map((layer) => layer.tiers.length));
  const fitting = ($("viewport").clientWidth - AXIS_LEFT) / columns;
  const width = Math.max(fitting, Math.min(fitting * zoom, MAX_CELL));
  return { columns, width, height: Math.max(MIN_ROW, Math.min(width, MAX_CELL)) };
}

// Sizes the scrolled area and the canvas, and returns a pen that draws in CSS pixels.
function prepareCanvas({ columns, width, height }) {
  const [canvas, viewport] = [$("map"), $("viewport")];
  const setSize = (node, across, down) => Object.assign(node.style, { width: `${across}px`, height: `${down}px` });
  setSize($("extent"), Math.floor(AXIS_LEFT + columns * width), Math.ceil(AXIS_TOP + layers.length * height));
  setSize(canvas, viewport.clientWidth, viewport.clientHeight);
  canvas.width = viewport.clientWidth * devicePixelRatio;
  canvas.height = viewport.clientHeight * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return pen;
}

function drawMap() {
  if (!layers.length || !$("viewport").clientWidth) return;
  const geometry = mapGeometry();
  const [{ columns, width, height }, pen] = [geometry, prepareCanvas(geometry)];
  const { scrollLeft, scrollTop, clientWidth, clientHeight } = $("viewport");
  const style = getComputedStyle($("map"));
  const colour = (name) => style.getPropertyValue(`--${name}`);
  const colours = Object.fromEntries(Object.entries(TIERS).map(([letter, [, name]]) => [letter, colour(name)]));
  const snap = (length) => Math.round(length * devicePixelRatio) / devicePixelRatio;
  const x = (column) => snap(AXIS_LEFT + column * width - scrollLeft);
  const y = (row) => snap(AXIS_TOP + row * height - scrollTop);
  const gap = width > 5 ? 1 : 0;
  const cell = (row, column) => [x(column), y(row), x(column + 1) - x(column) - gap, y(row + 1) - y(row) - gap];

  layers.forEach(({ tiers, picks }, row) => {
    if (y(row + 1) < 0 || y(row) > clientHeight) return;
    const most = Math.max(1, ...picks);
    for (let column = Math.floor(scrollLeft / width); column < picks.length && x(column) < clientWidth; column++) {
      pen.fillStyle = colours[tiers[column]];
      pen.globalAlpha = 0.18 + 0.82 * (picks[column] / most) ** 0.7;
      pen.fillRect(...cell(row, column));
    }
  });
  Object.assign(pen, { globalAlpha: 1, strokeStyle: style.color, lineWidth: 2 });
  if (chosen) pen.strokeRect(...cell(...chosen));

  pen.clearRect(0, 0, clientWidth, AXIS_TOP);
  pen.clearRect(0, 0, AXIS_LEFT, clientHeight);
  Object.assign(pen, { fillStyle: colour("faint"), font: "10px system-ui, sans-serif", textBaseline: "middle" });
  const step = (size, room) => 2 ** Math.max(0, Math.ceil(Math.log2(room / size)));
  pen.textAlign = "center";
  for (let column = 0; column < columns; column += step(width, 24)) {
    if (x(column + 0.5) >= AXIS_LEFT) pen.fillText(column, x(column + 0.5), AXIS_TOP / 2);
  }
  pen.textAlign = "right";
  for (let row = 0; row < layers.length; row += step(height, 14)) {
    if (y(row + 0.5) >= AXIS_TOP) pen.fillText(layers[row].layer, AXIS_LEFT - 4, y(row + 0.5));
  }
  $("zoom-in").disabled = width >= MAX_CELL;
  $("zoom-out").disabled = zoom === 1;
}

function choose(row, column) {
  const clamp = (index, count) => Math.max(0, Math.min(Math.floor(index), count - 1));
  row = clamp(row, layers.length);
  const { layer, tiers, picks } = layers[row];
  column = clamp(column, picks.length);
  chosen = [row, column];
  const times = picks[column] === 1 ? "once" : `${picks[column]} times`;
  setText($("cell"), `Layer ${layer}, expert ${column}: ${TIERS[tiers[column]][0]}, picked ${times}.`);
}

// The row and column, with fractions, at a point of the canvas.
function cellAt(x, y) {
  const [{ width, height }, { scrollLeft, scrollTop }] = [mapGeometry(), $("viewport")];
  return [(y + scrollTop - AXIS_TOP) / height, (x + scrollLeft - AXIS_LEFT) / width];
}

// Keeps what is at the point where it is.
function zoomMap(factor, x = $("map").clientWidth / 2, y = $("map").clientHeight / 2) {
  const [row, column] = cellAt(x, y);
  if (factor < 1 || mapGeometry().width < MAX_CELL) zoom = Math.max(1, zoom * factor);
  drawMap();
  const { width, height } = mapGeometry();
  $("viewport").scrollTo(AXIS_LEFT + column * width - x, AXIS_TOP + row * height - y);
}

function revealChosen() {
  const [{ width, height }, viewport, [row, column]] = [mapGeometry(), $("viewport"), chosen];
  const reveal = (scroll, index, size, room) => Math.min(index * size, Math.max(scroll, (index + 1) * size - room));
  viewport.scrollTo(
    reveal(viewport.scrollLeft, column, width, viewport.clientWidth - AXIS_LEFT),
    reveal(viewport.scrollTop, row, height, viewport.clientHeight - AXIS_TOP));
}

function enlargeMap(isLarge) {
  $("enlarge").ariaExpanded = $("experts").classList.toggle("large", isLarge);
  $("enlarge").textContent = isLarge ? "Close" : "Full window";
}

function showExperts(counts, map) {
  layers = map.layers;
  const places = layers.map((layer) => layer.tiers).join("");
  const lookups = Math.max(1, counts.vram_hits + counts.ram_hits + counts.disk_hits);
  patch($("tiers"), Object.entries(TIERS).map(([letter, [label, name]]) => {
    const share = ((100 * counts[`${name}_hits`]) / lookups).toFixed(1);
    const text = `${label}: ${places.split(letter).length - 1} experts, ${share}% of lookups`;
    return tree("div", [text], { style: `--tier: var(--${name})` });
  }));
  const { disk_read_bytes, disk_busy_ns } = counts;
  setText($("disk"), disk_busy_ns ? `The disk reads ${(disk_read_bytes / disk_busy_ns).toFixed(2)} GB/s.` : "");
  $("experts").hidden = !layers.length;
  $("experts").classList.remove("stale");
  if (chosen && layers.length) choose(...chosen);
  else setText($("cell"), "Point at an expert to see its numbers.");
  drawMap();
}

function markExpertsStale() {
  $("experts").classList.add("stale");
  setText($("cell"), "Out of date: the server has sent no new figures.");
}

$("map").onpointermove = $("map").onpointerdown = ({ offsetX, offsetY }) => {
  choose(...cellAt(offsetX, offsetY));
  drawMap();
};
$("map").onkeydown = (event) => {
  const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  const factor = { "+": 2, "=": 2, "-": 0.5 }[event.key];
  if (!(step || factor) || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const [row, column] = chosen ?? [0, 0];
  if (step) choose(row + step[0], column + step[1]);
  else zoomMap(factor);
  if (chosen) revealChosen();
  drawMap();
};
// A pinch on a touchpad arrives as the wheel with Ctrl.
$("map").addEventListener("wheel", (event) => {
  if (!event.ctrlKey) return;
  event.preventDefault();
  zoomMap(2 ** Math.max(-1, Math.min(-event.deltaY / 100, 1)), event.offsetX, event.offsetY);
}, { passive: false });
$("zoom-in").onclick = () => zoomMap(2);
$("zoom-out").onclick = () => zoomMap(0.5);
$("enlarge").onclick = () => enlargeMap(!$("experts").matches(".large"));
$("viewport").onscroll = drawMap;
new ResizeObserver(() => requestAnimationFrame(drawMap)).observe($("viewport"));

