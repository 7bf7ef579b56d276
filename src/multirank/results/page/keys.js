// The table is one tab stop. Inside it the keys are a spreadsheet's.
const CELL = "tbody [tabindex]:not(a)";
const ROWS_A_PAGE = 10;

function makeTabStop(cell) {
  for (const old of byId("table").querySelectorAll("[tabindex='0']")) old.tabIndex = -1;
  if (cell) cell.tabIndex = 0;
}

// Scrolls so that neither the headings nor the names cover the cell.
function reveal(cell) {
  const corner = byId("head").querySelector("th");
  byId("frame").style.scrollPadding = `${corner.offsetHeight}px 0 0 ${corner.offsetWidth}px`;
  if (!cell.cellIndex) byId("frame").scrollLeft = 0;
  cell.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function moveTo(cell) {
  cell.focus({ preventScroll: true });
  reveal(cell);
}

function onKey(event) {
  const cell = event.target.closest(CELL);
  if (!cell || event.altKey || event.metaKey) return;
  if (event.key === "Enter" || event.key === " ") {
    event.preventDefault();
    return (cell.querySelector("a") ?? cell).click();
  }
  const rows = [...byId("table").querySelectorAll("tbody tr:not(.title)")];
  const [y, x] = [rows.indexOf(cell.parentElement), cell.cellIndex];
  const target = {
    ArrowLeft: [y, x - 1],
    ArrowRight: [y, x + 1],
    ArrowUp: [y - 1, x],
    ArrowDown: [y + 1, x],
    PageUp: [y - ROWS_A_PAGE, x],
    PageDown: [y + ROWS_A_PAGE, x],
    Home: event.ctrlKey ? [0, x] : [y, 0],
    End: event.ctrlKey ? [Infinity, x] : [y, Infinity],
  }[event.key];
  if (!target) return;
  event.preventDefault();
  const within = (list, place) => list[Math.max(0, Math.min(place, list.length - 1))];
  moveTo(within(within(rows, target[0]).querySelectorAll(CELL), target[1]));
}

function listenToKeys() {
  byId("table").onkeydown = onKey;
  byId("table").addEventListener("focusin", ({ target }) => {
    makeTabStop(target.closest(CELL));
    if (target.matches(":focus-visible")) reveal(target.closest(CELL));
  });
  for (const button of byId("skips").children) {
    button.onclick = () => {
      const section = byId(button.value);
      byId("frame").scrollTop = section.offsetTop - byId("head").offsetHeight;
      moveTo(section.querySelector("td"));
    };
  }
}
