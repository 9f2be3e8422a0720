// Going through a report's photographs, and correcting their labels. Users' text only ever goes into text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const { grades, gradeTexts, photographs, totals, sheets } = JSON.parse(byId("review-data").textContent);
const AT_ONCE = 12;
const NOTE_HEADER = "review_note";
const state = { cell: null, listed: [], tiles: AT_ONCE, position: 0, stored: true };
const filters = new Map();

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const gradeName = (grade) => (grade === "" ? "ungradable" : `${grade} ${grades[grade]}`);

// Corrections. Each sheet has its own, by the place of the grade: {row, columns, grade, note}.

const storageKey = (sheet) => `aptos-corrections-${sheet.key}`;
const placeOf = (photograph) => `${photograph.row}:${photograph.columns}`;
const correctionOf = (photograph) => sheets[photograph.sheet].corrections[placeOf(photograph)];
const gradeOf = (photograph) => correctionOf(photograph)?.grade ?? photograph.label;

function loadCorrections() {
  for (const sheet of sheets) {
    try {
      sheet.corrections = JSON.parse(localStorage.getItem(storageKey(sheet))) ?? {};
    } catch {
      sheet.corrections ??= {};
      state.stored = false;
    }
  }
}

function storeCorrections(sheet) {
  try {
    if (Object.keys(sheet.corrections).length) localStorage.setItem(storageKey(sheet), JSON.stringify(sheet.corrections));
    else localStorage.removeItem(storageKey(sheet));
  } catch {
    state.stored = false;
  }
}

function correct(photograph, change) {
  const sheet = sheets[photograph.sheet];
  const correction = { row: photograph.row, columns: photograph.columns, ...correctionOf(photograph), ...change };
  if (correction.grade === photograph.label) delete correction.grade;
  if ("grade" in correction || correction.note) sheet.corrections[placeOf(photograph)] = correction;
  else delete sheet.corrections[placeOf(photograph)];
  storeCorrections(sheet);
  showGrade(photograph);
}

// As in aptos's own tables, an apostrophe keeps text from becoming a spreadsheet's formula.
function csvCell(text) {
  if (/^'*[=+\-@\t\r]/.test(text) && !/^-\d+(\.\d+)?$/.test(text)) text = `'${text}`;
  return /[",;|\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function correctedFile(sheet) {
  const corrections = Object.values(sheet.corrections);
  const addsNotes = corrections.some(({ note }) => note) && !sheet.header.includes(NOTE_HEADER);
  const header = addsNotes ? [...sheet.header, NOTE_HEADER] : sheet.header;
  const rows = sheet.rows.map((row) => (addsNotes ? [...row, ""] : [...row]));
  const notes = header.indexOf(NOTE_HEADER);
  for (const { row, columns, grade, note } of corrections) {
    if (grade !== undefined) for (const column of columns) rows[row][column] = gradeTexts[grade] ?? "";
    if (note) rows[row][notes] = [rows[row][notes], note.replace(/\s+/g, " ").trim()].filter(Boolean).join("; ");
  }
  const text = [header, ...rows].map((row) => `${row.map(csvCell).join(",")}\n`).join("");
  return /[^\0-\x7f]/.test(text) ? `\ufeff${text}` : text; // by that mark, Excel knows UTF-8
}

function download(sheet, name) {
  const href = URL.createObjectURL(new Blob([correctedFile(sheet)], { type: "text/csv" }));
  element("a", { href, download: name }).click();
}

// The gallery.

function listPhotographs() {
  const cell = state.cell?.dataset.cell;
  const view = byId("view").value;
  const listed = photographs.filter(
    (photograph) =>
      (!cell || cell === photograph.grade_cell || cell === photograph.referral_cell) &&
      [...filters].every(([name, menu]) => !menu.selectedIndex || menu.value === photograph.filters[name]),
  );
  if (view === "suspects") return listed.filter((one) => one.suspect).sort((a, b) => a.suspect - b.suspect);
  return view === "corrected" ? listed.filter(correctionOf) : listed;
}

function tile(photograph, position) {
  const grade = gradeOf(photograph);
  const badge = grade === photograph.label ? "Note" : `Now ${gradeName(grade)}`;
  return element(
    "button",
    { className: "tile", onclick: () => openViewer(position) },
    element("img", { src: photograph.picture, alt: "" }),
    element("code", { title: photograph.id_code }, photograph.id_code),
    element("span", {}, `Label ${photograph.label}, model ${photograph.diagnosis}`),
    correctionOf(photograph) ? element("mark", {}, badge) : "",
  );
}

function showGallery() {
  const cell = state.cell?.dataset.cell ?? "";
  const total = totals[cell] ?? 0;
  const here = photographs.filter((one) => !cell || cell === one.grade_cell || cell === one.referral_cell).length;
  state.listed = listPhotographs();
  byId("heading").textContent = state.cell?.title ?? "All photographs";
  byId("everything").hidden = !state.cell;
  for (const button of document.querySelectorAll("[data-cell]")) button.ariaPressed = button === state.cell;
  byId("count").textContent =
    counted(state.listed.length, "photograph") +
    (here < total ? `. The page has the most doubtful ${here} of these ${total.toLocaleString("en")}.` : ".");
  byId("tiles").replaceChildren(...state.listed.slice(0, state.tiles).map(tile));
  byId("more").hidden = state.listed.length <= state.tiles;

  const corrected = sheets.filter((sheet) => Object.keys(sheet.corrections).length);
  const number = corrected.reduce((sum, sheet) => sum + Object.keys(sheet.corrections).length, 0);
  byId("corrected").textContent = number ? counted(number, "correction") : "No corrections yet";
  byId("corrected").parentElement.classList.toggle("some", number > 0);
  byId("discard").hidden = !number;
  byId("downloads").replaceChildren(
    ...corrected.map((sheet) => {
      const name = `${sheet.name}-corrected.csv`;
      return element("button", { className: "main", onclick: () => download(sheet, name) }, `Download ${name}`);
    }),
  );
}

function startOver() {
  state.tiles = AT_ONCE;
  showGallery();
}

function chooseCell(button) {
  state.cell = button === state.cell ? null : button;
  startOver();
  byId("heading").scrollIntoView({ block: innerWidth < 900 ? "start" : "nearest" });
}

function addFilter(name) {
  const values = [...new Set(photographs.map((photograph) => photograph.filters[name]))];
  values.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const options = values.map((value) => new Option(value || "(none)", value));
  filters.set(name, element("select", { name, onchange: startOver }, new Option("All"), ...options));
  byId("filters").append(element("label", {}, `${capitalized(name)} `, filters.get(name)));
}

// The viewer.

const current = () => state.listed[state.position];

function showGrade(photograph) {
  const grade = gradeOf(photograph);
  for (const button of byId("grades").children) button.ariaPressed = button.value === String(grade);
  const change = grade === photograph.label ? "" : `Changed from ${gradeName(photograph.label)} to ${gradeName(grade)}.`;
  const warning = state.stored ? "" : "This browser cannot keep corrections, so download them before you leave.";
  byId("saved").textContent = `${change} ${warning}`.trim();
}

function showPhotograph(position) {
  state.position = Math.min(Math.max(position, 0), state.listed.length - 1);
  const photograph = current();
  const score = photograph.score === null ? "" : ` (score ${(Math.round(100 * photograph.score) / 100).toFixed(2)})`;
  const facts = [
    ["label", gradeName(photograph.label)],
    ["scored in", photograph.unit === photograph.id_code ? "" : photograph.unit],
    ["scored against", photograph.target === photograph.label ? "" : gradeName(photograph.target)],
    ["model", gradeName(photograph.diagnosis) + score],
    ["decision", photograph.decision],
    ...Object.entries(photograph.filters),
  ].filter(([, value]) => value);
  byId("facts").replaceChildren(
    ...facts.flatMap(([name, value]) => [element("dt", {}, capitalized(name)), element("dd", {}, value)]),
  );
  byId("stage").classList.remove("zoomed");
  byId("stage").replaceChildren(
    element("img", { src: photograph.picture, alt: `The photograph ${photograph.id_code}` }),
    photograph.heat ? element("img", { src: photograph.heat, alt: "Its heat map", className: "heat" }) : "",
  );
  byId("name").textContent = photograph.id_code;
  byId("position").textContent = `${state.position + 1} of ${state.listed.length}`;
  byId("note").value = correctionOf(photograph)?.note ?? "";
  showGrade(photograph);
}

function openViewer(position) {
  showPhotograph(position);
  byId("viewer").showModal();
}

function backToGallery() {
  state.tiles = Math.max(state.tiles, AT_ONCE * Math.ceil((state.position + 1) / AT_ONCE));
  showGallery();
  byId("tiles").children[state.position]?.focus();
}

function pressInViewer(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  const actions = {
    arrowleft: () => showPhotograph(state.position - 1),
    arrowright: () => showPhotograph(state.position + 1),
    h: () => byId("heat")?.click(),
    z: () => byId("stage").click(),
    n: () => byId("note").focus(),
    u: () => correct(current(), { grade: "" }),
    ...grades.map((_, grade) => () => correct(current(), { grade })),
  };
  const leavesNote = (key === "enter" || key === "escape") && (() => byId("stage").focus());
  const action = event.target === byId("note") ? leavesNote : actions[key];
  if (action) {
    event.preventDefault();
    action();
  }
}

function pressInGallery(event) {
  const tiles = [...byId("tiles").children];
  const across = tiles.filter((one) => one.offsetTop === tiles[0].offsetTop).length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -across, ArrowDown: across }[event.key];
  if (step && tiles[tiles.indexOf(event.target) + step]) {
    event.preventDefault();
    tiles[tiles.indexOf(event.target) + step].focus();
  }
}

function followPointer(event) {
  const { left, top } = byId("stage").getBoundingClientRect();
  byId("stage").style.setProperty("--centre", `${event.clientX - left}px ${event.clientY - top}px`);
}

Object.keys(photographs[0].filters).forEach(addFilter);
for (const button of document.querySelectorAll("[data-cell]")) button.onclick = () => chooseCell(button);
for (const button of document.querySelectorAll("[data-suspect]")) {
  button.onclick = () => {
    for (const menu of filters.values()) menu.selectedIndex = 0;
    byId("view").value = "suspects";
    state.cell = null;
    startOver();
    openViewer(Number(button.dataset.suspect));
  };
}
for (const button of byId("grades").children) {
  button.onclick = () => correct(current(), { grade: button.value && Number(button.value) });
}
byId("view").onchange = startOver;
byId("everything").onclick = () => chooseCell(null);
byId("tiles").onkeydown = pressInGallery;
byId("more").onclick = () => {
  state.tiles += 4 * AT_ONCE;
  showGallery();
};
byId("discard").onclick = () => {
  if (!confirm("Discard all your corrections and notes?")) return;
  for (const sheet of sheets) storeCorrections(Object.assign(sheet, { corrections: {} }));
  showGallery();
};
byId("viewer").onkeydown = pressInViewer;
byId("viewer").onclose = backToGallery;
byId("previous").onclick = () => showPhotograph(state.position - 1);
byId("next").onclick = () => showPhotograph(state.position + 1);
byId("close").onclick = () => byId("viewer").close();
byId("note").oninput = () => correct(current(), { note: byId("note").value });
byId("stage").onclick = () => byId("stage").classList.toggle("zoomed");
byId("stage").onpointermove = byId("stage").onpointerdown = followPointer;
onstorage = () => {
  loadCorrections(); // another tab has changed them
  if (!byId("viewer").open) showGallery();
};
loadCorrections();
showGallery();
