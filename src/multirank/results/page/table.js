// Draws the table. Each element that opens keeps its `row` and `column`.
const SECTIONS = new Map([["summary", ""], ["bugs", "Bugs"], ["combinations", "Combinations"], ["tests", "Tests"]]);
const small = (text, className = "") => text && element("small", { className }, ...[text].flat());

const headingOf = remembered((column) => {
  const { heading, about, days, complete, partial } = data.runs[column];
  const { ran } = tallyOf(data.tests, column);
  return element(
    "th",
    { scope: "col", title: about },
    element("b", {}, heading[0]),
    ...heading.slice(1).map((line) => small(line)),
    small(days && `run on ${days}`, "age"),
    partial ? small(`partial: ${counted(ran, "test")}`, "warning") : small(counted(ran, "test")),
    small(!complete && "incomplete", "warning"),
  );
});

function nameCell({ name, bug, conditions, isSure }) {
  const cell = element("th", { scope: "row", tabIndex: -1 });
  if (!bug) return Object.assign(cell, { textContent: name });
  const lines = [
    element("b", {}, bugLink(bug, { tabIndex: -1 })),
    small(isSure !== undefined && (isSure ? "Your error is this bug's." : "Possibly: other faults give your error too."), "warning"),
    bug.entry ? element("div", {}, ...prose(bug.entry.breaks)) : small(bug.error),
    small(conditions.length && prose(`Only ${conditions.join("; or ")}.`), "warning"),
    small(bug.entry && prose(`Workaround: ${bug.entry.workaround}`), "workaround"),
  ];
  cell.append(...lines.filter(Boolean));
  return cell;
}

function resultCell(row, column) {
  const { states, lines, partial } = row.cell(column);
  const className = [classOf(states[0]), partial && "partial", lines.at(-1) === "GPU" && "gpu"].filter(Boolean).join(" ");
  return element("td", { className, tabIndex: -1, row, column }, lines[0], ...lines.slice(1).map((line) => small(line)));
}

function drawSection(id, rows, columns, most) {
  const across = (cell, className) => element("tr", { className }, cell, element("th", { colSpan: columns.length }));
  const lines = rows
    .slice(0, most)
    .map((row) => element("tr", {}, nameCell(row), ...columns.map((column) => resultCell(row, column))));
  if (rows.length && SECTIONS.get(id)) lines.unshift(across(element("th", { scope: "rowgroup" }, SECTIONS.get(id)), "title"));
  if (rows.length > most) {
    lines.push(across(element("th", { className: "more", tabIndex: -1 }, `Show more of the other ${rows.length - most}`), ""));
  }
  byId(id).replaceChildren(...lines);
}

function status(table, view) {
  const parts = [`${table.bugs.length} of ${data.bugs.length} bugs, ${table.tests.length} of ${data.tests.length} tests.`];
  if (table.isError && !table.bugs.length) parts.push("No known bug has this error. `multirank explain` reads a whole log, and says what to try.");
  else if (!table.bugs.length && !table.tests.length) parts.push("Nothing matches these filters.");
  if (table.job.models.length) parts.push(`The model is taken as ${table.job.models.join(" or ")}.`);
  if (table.job.models.length && table.job.words.has("tp")) parts.push("With a model, tp stands for the plan that transformers has for it.");
  if (table.job.models.length && !view.recipe.length) parts.push("Tick your recipe for the bugs that any model meets.");
  if (lacksParallelism(table.job)) parts.push("The recipe names no parallelism, so the bugs that need one are left out.");
  if (view.differs && table.columns.length < 2) parts.push("Choose two releases or more to see what differs.");
  if (table.uncompared) parts.push(`Not shown: ${counted(table.uncompared, "test")} that only some of these runs have.`);
  if (view.gone.length) parts.push(`This page has no run of ${view.gone.join("; ")}.`);
  return parts.join(" ");
}

function drawTable(table, view) {
  byId("head").replaceChildren(element("tr", {}, element("th", {}, "Newest first"), ...table.columns.map(headingOf)));
  for (const id of SECTIONS.keys()) drawSection(id, table[id], table.columns, id === "tests" ? view.rows : view.rows + PAGE);
  for (const button of byId("skips").children) button.disabled = !table[button.value].length;
  byId("count").replaceChildren(...prose(status(table, view)));
  byId("releases").querySelector("span").textContent = `${table.columns.length} of ${data.runs.length}`;
}
