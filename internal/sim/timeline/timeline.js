"use strict";
// The page defines `run`, a timeline.Run. Its strings are only ever used as text.

const KINDS = {
  send: { label: "messages", symbol: "╲" },
  unread: { label: "never read", symbol: "×" },
  sync: { label: "syncs", symbol: "◆" },
  log: { label: "logs", symbol: "●" },
  yield: { label: "forced yields", symbol: "▼" },
  lifecycle: { label: "host and test", symbol: "■" },
  socket: { label: "sockets", symbol: "╷" },
};
const AXIS_HEIGHT = 24, FAULT_ROW_HEIGHT = 20, MAX_FAULT_ROWS = 8, RIGHT_MARGIN = 16;
const PAGE_LENGTH = 300, MAX_LINES = 1000, MIN_SPAN = 1e-5, HIT_RADIUS = 8, FONT = "12px system-ui, sans-serif";

const getElement = (id) => document.getElementById(id);
const getColor = (name) => getComputedStyle(document.body).getPropertyValue("--" + name);
const formatTime = (seconds) => seconds.toFixed(6) + " s";
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

const events = run.Events;
const duration = Math.max(events.at(-1)?.Time ?? 0, 1e-3);
const hosts = [...new Set(["(test)", ...events.map((e) => e.Host)])];
const laneIndexes = new Map(hosts.map((host, index) => [host, index]));
const laneHeight = clamp(Math.floor(320 / hosts.length), 16, 56);
const labelWidth = clamp(24 + 7 * hosts.reduce((length, host) => Math.max(length, host.length), 0), 70, 160);

// gaps are the intervals whose events were not all retained.
const gaps = [];
for (let i = events.length - 1; i >= 0; i--) {
  const e = events[i], previous = events[i - 1] ?? { Index: -1, Time: 0 };
  e.group = e.Kind === "receive" ? "send" : e.Kind;
  if (e.Kind === "send" && e.ReceiveTime === undefined && gaps.length === 0) e.group = "unread";
  e.searchText = (e.Host + " " + e.Text).toLowerCase();
  if (e.Index > previous.Index + 1) gaps.push([previous.Time, e.Time]);
}
const intervalFaults = run.Faults.filter((f) => !f.YieldCount);
// Each fault takes the first row that has room for its bar and, in the whole run's view, its label.
const rowEndTimes = [];
for (const f of intervalFaults) {
  const labelDuration = (duration * (f.Description.length + 3) * 6.5) / (innerWidth - 200);
  f.row = rowEndTimes.findIndex((end) => end < Math.min(f.Start, duration - labelDuration));
  f.hasLabel = f.row >= 0 || rowEndTimes.length < MAX_FAULT_ROWS;
  if (f.row < 0) f.row = Math.min(rowEndTimes.length, MAX_FAULT_ROWS - 1);
  rowEndTimes[f.row] = Math.max(f.End ?? duration, f.Start + labelDuration);
}
const faultRowCount = rowEndTimes.length;
const axisHeight = AXIS_HEIGHT + faultRowCount * FAULT_ROW_HEIGHT;

const hiddenKinds = new Set();
let matchingEvents = events, selectedEvent = null, viewStart = 0, viewEnd = duration, width = 0, renderRequested = false;

const getPlotWidth = () => width - labelWidth - RIGHT_MARGIN;
const timeToX = (time) => labelWidth + ((time - viewStart) / (viewEnd - viewStart)) * getPlotWidth();
const xToTime = (x) => viewStart + ((x - labelWidth) / getPlotWidth()) * (viewEnd - viewStart);
const hostToY = (host) => (laneIndexes.get(host) + 0.5) * laneHeight;
const isInView = (e) => e.Time >= viewStart && e.Time <= viewEnd;
// Marks are above or below the lane's line, so that messages do not hide them.
const eventToY = (e) => hostToY(e.Host) + laneHeight * ({ log: -0.26, lifecycle: -0.26, sync: 0.26, yield: 0.26 }[e.Kind] ?? 0);

function setView(start, end) {
  const margin = duration / 100, span = clamp(end - start, MIN_SPAN, duration + 2 * margin);
  viewStart = clamp(start, -margin, duration + margin - span);
  viewEnd = viewStart + span;
  requestRender();
}

function zoomBy(factor, center = selectedEvent && isInView(selectedEvent) ? selectedEvent.Time : (viewStart + viewEnd) / 2) {
  setView(center - (center - viewStart) * factor, center + (viewEnd - center) * factor);
}

const panBy = (seconds) => setView(viewStart + seconds, viewEnd + seconds);
const showWholeRun = () => setView(-duration, 2 * duration);

function requestRender() {
  if (renderRequested) return;
  renderRequested = true;
  requestAnimationFrame(() => {
    renderRequested = false;
    width = getElement("lanes").parentElement.clientWidth;
    drawAxis();
    drawLanes();
    renderEventTable();
  });
}

function resetCanvas(id, height) {
  const canvas = getElement(id), scale = Math.min(devicePixelRatio, 16000 / height); // browsers limit a canvas's size
  Object.assign(canvas, { width: width * scale, height: height * scale });
  Object.assign(canvas.style, { width: width + "px", height: height + "px" });
  const context = canvas.getContext("2d");
  context.scale(scale, scale);
  return Object.assign(context, { font: FONT, textBaseline: "middle" });
}

function fillRectangle(context, color, alpha, ...rectangle) {
  Object.assign(context, { fillStyle: getColor(color), globalAlpha: alpha });
  context.fillRect(...rectangle);
  context.globalAlpha = 1;
}

function fillInterval(context, color, alpha, start, end, y, height) {
  if (end < viewStart || start > viewEnd) return;
  const left = Math.max(timeToX(start), labelWidth);
  fillRectangle(context, color, alpha, left, y, Math.max(Math.min(timeToX(end), width) - left, 2), height);
}

function listTicks() {
  const minStep = ((viewEnd - viewStart) * 90) / getPlotWidth(), power = 10 ** Math.floor(Math.log10(minStep));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= minStep), ticks = [];
  for (let n = Math.max(Math.ceil(viewStart / step), 0); n * step <= viewEnd; n++) {
    ticks.push({ x: Math.round(timeToX(n * step)), label: (n * step).toFixed(Math.max(0, -Math.floor(Math.log10(step) + 1e-9))) + " s" });
  }
  return ticks;
}

function drawAxis() {
  const context = resetCanvas("axis", axisHeight);
  for (const { x, label } of listTicks()) {
    fillRectangle(context, "border", 1, x, 4, 1, axisHeight);
    context.fillStyle = getColor("muted");
    if (x + 4 + context.measureText(label).width < width) context.fillText(label, x + 4, AXIS_HEIGHT / 2);
  }
  intervalFaults.forEach((f) => {
    const y = AXIS_HEIGHT + f.row * FAULT_ROW_HEIGHT, end = f.End ?? duration;
    if (end < viewStart || f.Start > viewEnd) return;
    fillInterval(context, "fault", 0.35, f.Start, end, y + 1, FAULT_ROW_HEIGHT - 3);
    const x = Math.min(Math.max(timeToX(f.Start), labelWidth) + 5, width - context.measureText(f.Description).width - 4);
    context.fillStyle = getColor("text");
    if (f.hasLabel) context.fillText(f.Description, x, y + FAULT_ROW_HEIGHT / 2);
  });
  context.fillStyle = getColor("muted");
  if (faultRowCount > 0) context.fillText("faults", 10, AXIS_HEIGHT + FAULT_ROW_HEIGHT / 2);
}

function drawLanes() {
  const height = hosts.length * laneHeight, context = resetCanvas("lanes", height);
  hosts.forEach((host, index) => {
    if (index % 2 === 0) fillRectangle(context, "stripe", 1, 0, index * laneHeight, width, laneHeight);
    fillRectangle(context, "border", 1, labelWidth, Math.round(hostToY(host)), width, 1);
    context.fillStyle = getColor("text");
    context.fillText(host, 10, hostToY(host), labelWidth - 16);
  });
  for (const { x } of listTicks()) fillRectangle(context, "border", 0.6, x, 0, 1, height);
  context.beginPath();
  context.rect(labelWidth, 0, width, height);
  context.clip();
  for (const f of intervalFaults) {
    for (const host of f.Hosts) fillInterval(context, "fault", 0.18, f.Start, f.End ?? duration, hostToY(host) - laneHeight / 2, laneHeight);
  }
  for (const [start, end] of gaps) fillInterval(context, "socket", 0.25, start, end, 0, height);
  drawMessages(context);
  drawMarks(context);
  if (selectedEvent) {
    Object.assign(context, { strokeStyle: getColor("text"), lineWidth: 2 });
    context.beginPath();
    context.arc(timeToX(selectedEvent.Time), eventToY(selectedEvent), HIT_RADIUS, 0, 2 * Math.PI);
    context.stroke();
  }
}

// drawMessages draws a line from each write to the read that consumed it. Lines that would cover
// the same pixels are drawn once. If they would hide the lanes, only their ends are drawn.
function drawMessages(context) {
  const lines = new Map();
  for (const e of matchingEvents) {
    if (e.ReceiveTime === undefined || e.ReceiveTime < viewStart || e.Time > viewEnd) continue;
    const line = [timeToX(e.Time), hostToY(e.Host), timeToX(e.ReceiveTime), hostToY(e.Peer)];
    lines.set(line.map(Math.round).join(), line);
  }
  if (lines.size > MAX_LINES) return drawMessageDensity(context, lines.values());
  const sparse = lines.size < 250, color = getColor("send");
  Object.assign(context, { strokeStyle: color, fillStyle: color, globalAlpha: clamp(200 / lines.size, 0.1, 0.85) });
  for (const [x1, y1, x2, y2] of lines.values()) {
    context.beginPath();
    context.moveTo(x1, y1);
    context.lineTo(x2, y2);
    context.stroke();
    if (!sparse) continue;
    const angle = Math.atan2(y2 - y1, x2 - x1);
    context.beginPath();
    context.moveTo(x2, y2);
    for (const side of [-0.4, 0.4]) context.lineTo(x2 - 8 * Math.cos(angle + side), y2 - 8 * Math.sin(angle + side));
    context.fill();
  }
  context.globalAlpha = 1;
}

function drawMessageDensity(context, lines) {
  const height = laneHeight / 4;
  Object.assign(context, { fillStyle: getColor("send"), globalAlpha: 0.3 });
  for (const [x1, y1, x2, y2] of lines) {
    context.fillRect(x1, y1 - height / 2, 1, height);
    context.fillRect(x2, y2 - height / 2, 1, height);
  }
  context.globalAlpha = 1;
}

function drawMarks(context) {
  const visibleEvents = matchingEvents.filter(isInView);
  context.textAlign = "center";
  for (const kind of ["socket", "yield", "sync", "unread", "lifecycle", "log"]) {
    const drawn = new Set();
    Object.assign(context, { fillStyle: getColor(kind), font: kind === "unread" ? "bold 16px sans-serif" : "11px sans-serif" });
    for (const e of visibleEvents) {
      const x = timeToX(e.Time), key = e.group === kind && Math.round(x / 2) + e.Host;
      if (!key || drawn.has(key)) continue;
      drawn.add(key);
      context.fillText(KINDS[kind].symbol, x, eventToY(e));
    }
  }
}

function describeEvent(e) {
  if (e.group === "unread") return `${e.Text}  (never read by ${e.Peer})`;
  return e.ReceiveTime === undefined ? e.Text : `${e.Text}  (read after ${((e.ReceiveTime - e.Time) * 1000).toFixed(3)} ms)`;
}

function appendRow(body, texts, onClick) {
  const row = body.insertRow();
  texts.forEach((text, index) => {
    Object.assign(row.insertCell(), { textContent: text, className: body.parentElement.tHead.rows[0].cells[index].className });
  });
  row.tabIndex = 0;
  row.onclick = () => getSelection().isCollapsed && onClick();
  row.onkeydown = (key) => key.key === "Enter" && onClick();
  return row;
}

// renderEventTable lists one page of the events in view, around the selected one.
function renderEventTable() {
  const visibleEvents = matchingEvents.filter(isInView), body = getElement("events"), section = getElement("events-section");
  const first = clamp(visibleEvents.indexOf(selectedEvent) - PAGE_LENGTH / 2, 0, visibleEvents.length - PAGE_LENGTH);
  const page = visibleEvents.slice(first, first + PAGE_LENGTH), laterEvent = visibleEvents[first + PAGE_LENGTH];
  body.replaceChildren();
  if (first > 0) appendRow(body, ["", "", `Show ${first} earlier events…`], () => selectEvent(visibleEvents[first - 1]));
  for (const e of page) {
    const row = appendRow(body, [formatTime(e.Time), e.Host, describeEvent(e)], () => selectEvent(e));
    if (e.group !== "send") row.cells[2].style.color = `var(--${e.group === "socket" ? "muted" : e.group})`;
    row.classList.toggle("selected", e === selectedEvent);
  }
  if (laterEvent) appendRow(body, ["", "", `Show ${visibleEvents.length - first - PAGE_LENGTH} later events…`], () => selectEvent(laterEvent));
  section.scrollTop = (body.querySelector(".selected")?.offsetTop ?? 0) - section.clientHeight / 2;
  const omittedCount = run.EventCount - events.length;
  getElement("status").textContent = `${visibleEvents.length} of ${run.EventCount} events are in view.` +
    (omittedCount > 0 ? ` In the grey intervals, ${omittedCount} events were not retained.` : "");
}

function selectEvent(e) {
  selectedEvent = e;
  requestRender();
}

function showFault(f) {
  const end = f.End ?? duration, margin = Math.max((end - f.Start) / 8, 0.02);
  selectEvent(matchingEvents.find((e) => e.Time >= f.Start));
  setView(f.Start - margin, end + margin);
}

function applyFilter() {
  const query = getElement("filter").value.toLowerCase();
  matchingEvents = events.filter((e) => !hiddenKinds.has(e.group) && e.searchText.includes(query));
  requestRender();
}

function findEventAt({ offsetX, offsetY }) {
  let nearest = null, minDistance = HIT_RADIUS;
  for (const e of matchingEvents) {
    const distance = Math.hypot(timeToX(e.Time) - offsetX, eventToY(e) - offsetY);
    if (distance < minDistance && isInView(e)) [nearest, minDistance] = [e, distance];
  }
  return nearest;
}

function updateTooltip(pointer) {
  const e = findEventAt(pointer), tooltip = getElement("tooltip");
  tooltip.hidden = !e;
  if (!e) return;
  tooltip.textContent = `${formatTime(e.Time)}  ${e.Host}\n${describeEvent(e)}`;
  tooltip.style.left = "0";
  tooltip.style.left = Math.min(pointer.clientX + 12, innerWidth - tooltip.offsetWidth - 20) + "px";
  tooltip.style.top = pointer.clientY + 16 + "px";
}

function initChartInput() {
  const canvas = getElement("lanes");
  let dragX = null, dragDistance = 0;
  canvas.onpointerdown = (pointer) => {
    [dragX, dragDistance] = [pointer.offsetX, 0];
    canvas.setPointerCapture(pointer.pointerId);
  };
  canvas.onpointermove = (pointer) => {
    if (dragX === null) return updateTooltip(pointer);
    panBy(xToTime(dragX) - xToTime(pointer.offsetX));
    dragDistance += Math.abs(pointer.offsetX - dragX);
    dragX = pointer.offsetX;
  };
  canvas.onlostpointercapture = () => (dragX = null);
  canvas.onpointerleave = () => (getElement("tooltip").hidden = true);
  canvas.onclick = (pointer) => dragDistance < 4 && selectEvent(findEventAt(pointer));
  canvas.ondblclick = (pointer) => zoomBy(1 / 4, xToTime(pointer.offsetX));
  canvas.addEventListener("wheel", (wheel) => {
    if (!wheel.ctrlKey && !wheel.metaKey) return;
    wheel.preventDefault();
    zoomBy(Math.exp(clamp(wheel.deltaY, -50, 50) / 100), xToTime(wheel.offsetX));
  }, { passive: false });
  canvas.onkeydown = ({ key }) => {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (direction) panBy((direction * (viewEnd - viewStart)) / 5);
  };
  getElement("axis").onclick = ({ offsetX, offsetY }) => {
    const row = Math.floor((offsetY - AXIS_HEIGHT) / FAULT_ROW_HEIGHT);
    const fault = intervalFaults.findLast((f) => f.row === row && timeToX(f.Start) - HIT_RADIUS <= offsetX);
    if (fault) showFault(fault);
  };
}

function initToolbar() {
  for (const [kind, { label, symbol }] of Object.entries(KINDS)) {
    if (!events.some((e) => e.group === kind)) continue;
    const checkbox = Object.assign(document.createElement("input"), { type: "checkbox", checked: true });
    const sample = Object.assign(document.createElement("b"), { textContent: ` ${symbol} ` });
    sample.style.color = `var(--${kind})`;
    checkbox.onchange = () => {
      hiddenKinds[checkbox.checked ? "delete" : "add"](kind);
      applyFilter();
    };
    getElement("kinds").appendChild(document.createElement("label")).append(checkbox, sample, label);
  }
  getElement("filter").oninput = applyFilter;
  getElement("zoom-in").onclick = () => zoomBy(1 / 3);
  getElement("zoom-out").onclick = () => zoomBy(3);
  getElement("zoom-reset").onclick = showWholeRun;
}

function renderFaultTable() {
  getElement("faults-section").hidden = run.Faults.length === 0;
  for (const f of run.Faults) {
    const source = f.YieldCount ? `count: ${f.YieldCount}` : f.ID ? `fault ${f.ID}` : "the test";
    appendRow(getElement("faults"), [formatTime(f.Start), f.End === null ? "the end" : formatTime(f.End), source, f.Description], () => showFault(f));
  }
}

renderFaultTable();
initToolbar();
initChartInput();
addEventListener("resize", requestRender);
matchMedia("(prefers-color-scheme: dark)").onchange = requestRender;
if (run.Faults.length > 0) selectedEvent = events.find((e) => e.Time >= (intervalFaults[0] ?? run.Faults[0]).Start);
showWholeRun();
