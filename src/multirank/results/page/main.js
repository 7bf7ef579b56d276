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

function showDialog() {
  if (!byId("details").open) byId("details").showModal();
  byId("details").scrollTop = 0;
}

function showOpenCell() {
  if (BUGS.get(view.report)?.report) {
    drawReport(BUGS.get(view.report));
    return showDialog();
  }
  const row = [...SECTIONS.keys()].flatMap((id) => table[id]).find(({ key }) => key === view.open);
  const column = data.runs.findIndex((run) => nameOf(run) === view.on);
  if (!row || column < 0) return byId("details").close();
  // Closing gives the focus back to this cell.
  const cell = [...byId("table").querySelectorAll("td")].find((one) => one.row === row && one.column === column);
  if (cell) moveTo(cell);
  drawDetails(row, column, table.job);
  showDialog();
}

function choose(chosen) {
  keepInAddress(chosen);
  show(chosen);
}

function enter(part) {
  keepInAddress((view = { ...view, ...part }), true);
  showOpenCell();
}

function onClick({ target }) {
  const cell = target.closest(CELL);
  if (cell?.matches(".more")) {
    const [section, place] = [cell.closest("tbody"), cell.parentElement.sectionRowIndex];
    choose({ ...view, rows: view.rows + 5 * PAGE });
    moveTo(section.rows[place].cells[0]);
  } else if (cell?.row) {
    enter({ open: cell.row.key, on: nameOf(data.runs[cell.column]) });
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
document.onclick = (event) => {
  const report = event.target.closest("a")?.report;
  if (!report || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  enter({ report });
};
// Closing takes back the steps that opening made, so that Back then leaves the page.
byId("details").onclose = () => {
  if (byId("details").open || !(view.open || view.report)) return;
  view = { ...view, open: null, on: null, report: null };
  if (history.state?.steps) history.go(-history.state.steps);
  else keepInAddress(view);
};
onhashchange = () => {
  const chosen = viewOfAddress();
  const filters = (one) => JSON.stringify([one.recipe, one.releases, one.gone, one.search, one.verdict, one.differs, one.all, one.rows]);
  if (filters(chosen) !== filters(view)) return show(chosen);
  view = chosen; // the table stays, and with it the focus
  showOpenCell();
};
show(viewOfAddress());
