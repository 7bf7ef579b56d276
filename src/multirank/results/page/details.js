// The open cell: all that the results and the catalogue hold about it.
const LEFT_OUT = /(\[\.\.\.(?: [\d,]+ (?:characters|bytes|lines) left out \.\.\.)?\])/;
const FEW = 10;

const fact = (label, ...content) => element("p", {}, element("b", {}, `${label}: `), ...content);

function aboutBug(bug) {
  const range = fact("Range", bug.ranges.join(" or ") || "none known");
  if (!bug.entry) return [range];
  const { breaks, workaround, fixed, upstream, aliases } = bug.entry;
  return [
    element("p", {}, ...prose(breaks)),
    fact("Workaround", ...prose(workaround)),
    range,
    fact("First fixed", fixed),
    fact("Upstream", upstream),
    aliases.length && fact("Also reported as", aliases.join(", ")),
  ];
}

function withCutsMarked(text, ending) {
  const parts = text.split(LEFT_OUT).map((part, place) => (place % 2 ? element("mark", {}, part) : part));
  return element("pre", {}, ...parts, ending && " ", ending && element("mark", {}, ending));
}

function copyable(text, className, label) {
  const block = element("pre", { className }, text);
  const said = element("span", { role: "status" });
  const onclick = async () => {
    getSelection().selectAllChildren(block);
    // A page that is served without TLS has no `navigator.clipboard`.
    const isDone = await (navigator.clipboard?.writeText(text).then(() => true, () => false) ?? false);
    said.textContent = isDone || document.execCommand("copy") ? " Copied." : " Selected: press Ctrl+C.";
  };
  return element("div", {}, block, element("button", { type: "button", onclick }, label), said);
}

// A long report may name its cause far below its first lines.
function causeOf({ signature = "", failure = "" }, bug) {
  const isOfIt = (line) => bug.entry?.signs.some(({ match }) => pattern(match).test(line));
  const line = !isOfIt(signature) && failure.split("\n").findLast(isOfIt);
  return line && fact("Cause", withCutsMarked(line.replace(/^E\s+/, "")));
}

function failureOf(outcome, unfolded) {
  const { signature, failure, bugs, size } = outcome;
  if (!signature && !failure) return [];
  const causes = bugs.filter(([, state]) => !size && SHOWN.includes(state)).map(([id]) => causeOf(outcome, BUGS.get(id)));
  const ending = failure ? "[more in the report]" : !size && "[cut: the rest of the report was not stored]";
  return [
    signature && fact(size ? "Mismatch" : "Failure", withCutsMarked(signature, ending)),
    ...causes,
    failure && element("details", { open: unfolded }, element("summary", {}, "The report"), withCutsMarked(failure)),
  ];
}

function aboutTest(test, column, row, unfolded) {
  const outcome = outcomeOf(test, column);
  const where = outcome.device && outcome.verdict !== "skipped" ? ` on ${outcome.device}` : "";
  const bugs = outcome.bugs.map(([id, state, range]) => {
    const bug = BUGS.get(id);
    const explained = bug.entry && bug !== row.bug && PRESENT.includes(state);
    const words = explained ? prose(`. ${bug.entry.breaks} Workaround: ${bug.entry.workaround}`) : [];
    return element("p", {}, bugLink(bug), ` (${range}): ${state}`, ...words);
  });
  const off = test.gaps[column].split(" ");
  const gaps = (outcome.allowed ?? []).map(([kind, most], place) => `${kind}: off by ${off[place]}, where ${most} is allowed`);
  const notes = [...(outcome.notes ?? []), ...gaps].map((note) => element("li", {}, note));
  return element(
    "article",
    {},
    element("b", {}, outcome.verdict + where),
    ` ${test.id}`,
    ...bugs,
    outcome.skip && element("pre", {}, outcome.skip),
    ...failureOf(outcome, unfolded),
    notes.length && element("ul", {}, ...notes),
    outcome.rerun && copyable(outcome.rerun.join(test.quoted), "rerun", "Copy the command that reruns it"),
  );
}

function bugsOfRelease(rows, column, job) {
  const present = rows.filter((row) => PRESENT.includes(row.cell(column).states[0]));
  return present.map(({ bug, cell }) => {
    const more = job.recipe.length ? whatElse(bug, job, column) : null;
    return element(
      "article",
      { className: "bug" },
      bugLink(bug),
      `: ${cell(column).states[0]}`,
      ...(more?.length ? prose(`, only ${more.join(", ")}`) : []),
      element("p", {}, ...(bug.entry ? prose(`${bug.entry.breaks} Workaround: ${bug.entry.workaround}`) : [bug.error])),
    );
  });
}

function testsOf(row, column) {
  const stateOf = (test) => {
    const outcome = outcomeOf(test, column);
    return row.bug ? outcome?.bugs.find(([id]) => id === row.bug.id)?.[1] : outcome?.verdict;
  };
  const had = row.tests.filter(stateOf);
  // The summary lists the tests that its answer rests on. Where they are few, it lists all that failed.
  const isFew = had.filter((test) => FAILED.includes(stateOf(test))).length <= FEW;
  const telling = row.cell(column).standing?.tests.slice(0, FEW) ?? [];
  const isListed = (test) => !row.bugs || (isFew ? [...FAILING, "known"] : FAILING).includes(stateOf(test)) || telling.includes(test);
  const listed = had.filter(isListed);
  listed.sort((a, b) => worstFirst(stateOf(a), stateOf(b)));
  const absent = row.tests.filter((test) => !outcomeOf(test, column)).length;
  return [
    absent && !row.bugs && element("p", {}, `This run lacks ${absent} of ${counted(row.tests.length, "test")}.`),
    ...listed.slice(0, PAGE).map((test) => aboutTest(test, column, row, listed.length === 1)),
    listed.length > PAGE && element("p", {}, `And ${listed.length - PAGE} more: search for one by its name.`),
  ];
}

// The failure of another run, for a cell in which the bug did not show.
function exampleOf({ bug, cell }, column) {
  const isOfItsOwn = SHOWN.includes(cell(column).states[0]);
  return !isOfItsOwn && bug.error && fact("Where it showed", withCutsMarked(bug.error));
}

function drawDetails(row, column, job) {
  const { states: [state], standing } = row.cell(column);
  const parts = [
    element("h2", { id: "title" }, row.bug ? bugLink(row.bug) : row.name),
    element("p", {}, data.runs[column].about),
    standing && fact(standing.state, STANDINGS.get(standing.state)[1]),
    ...(row.bug ? [fact(signed(state), STATES.get(state)[1]), ...aboutBug(row.bug), exampleOf(row, column)] : []),
    ...testsOf(row, column),
    ...(row.bugs ? bugsOfRelease(row.bugs, column, job) : []),
  ];
  byId("inside").replaceChildren(...parts.filter(Boolean));
}

// The page of an unreported bug: a title, paragraphs and blocks of code.
function drawReport({ id, report }) {
  const paragraph = (text) =>
    text.startsWith("# ")
      ? element("p", {}, element("b", {}, ...prose(text.slice(2))))
      : element("p", {}, ...prose(text.replace(/\*\*(\w+:)\*\*/g, "$1")));
  const parts = report.split(/^```\w*\n?/m).flatMap((part, place) =>
    place % 2 ? copyable(part, "script", "Copy the script") : part.trim().split(/\n\n+/).map(paragraph),
  );
  byId("inside").replaceChildren(element("h2", { id: "title" }, id), ...parts);
}
