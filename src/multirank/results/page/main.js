// Joins the address, the controls, the table and the open cell.
let view, table;

function show(chosen) {
  view = chosen;
  table = tableOf(view);
  showInControls(view);
  drawTable(table, view);
  makeTabStop(byId("table").querySelector("td"));
  showOpenCell();
}

function showOpenCell() {
  const row = [...SECTIONS.keys()].flatMap((id) => table[id]).find(({ key }) => key === view.open);
  const column = data.runs.findIndex((run) => nameOf(run) === view.on);
  if (!row || column < 0) return byId("details").close();
  // Closing gives the focus back to this cell.
  const cell = [...byId("table").querySelectorAll("td")].find((one) => one.row === row && one.column === column);
  if (cell) moveTo(cell);
  drawDetails(row, column, view.recipe);
  if (!byId("details").open) byId("details").showModal();
  byId("details").scrollTop = 0;
}

function choose(chosen) {
  keepInAddress(chosen);
  show(chosen);
}

function onClick({ target }) {
  const cell = target.closest(CELL);
  if (cell?.matches(".more")) {
    const [section, place] = [cell.closest("tbody"), cell.parentElement.sectionRowIndex];
    choose({ ...view, rows: view.rows + 5 * PAGE });
    moveTo(section.rows[place].cells[0]);
  } else if (cell?.row) {
    view = { ...view, open: cell.row.key, on: nameOf(data.runs[cell.column]) };
    keepInAddress(view);
    showOpenCell();
  }
}

makeControls();
listenToKeys();
byId("table").onclick = onClick;
byId("filters").onsubmit = (event) => event.preventDefault();
byId("filters").oninput = () => {
  choose(viewOfControls());
  byId("frame").scrollTop = 0;
};
byId("clear").onclick = () => {
  byId("filters").reset();
  choose(viewOfControls());
};
byId("details").onclose = () => {
  if (!byId("details").open) keepInAddress((view = { ...view, open: null, on: null }));
};
onhashchange = () => show(viewOfAddress());
show(viewOfAddress());
