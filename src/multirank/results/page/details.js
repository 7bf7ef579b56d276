// The open cell: all that the results and the catalogue hold about it.
const LEFT_OUT = /(\[\.\.\.(?: [\d,]+ (?:characters|bytes|lines) left out \.\.\.)?\])/;
const CAUSE_LINES = 8;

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

// The lines by which a bug was recognised. Where they were not stored, what such lines say.
function causeOf({ signature = "", failure = "" }, bug) {
  const patterns = patternsOf(bug);
  if (!patterns.length || patterns.some((pattern) => pattern.test(signature))) return null;
  const raised = failure.split("\n").filter((line) => line.startsWith("E ")).map((line) => line.replace(/^E\s+/, ""));
  for (const text of [raised.join("\n"), failure]) {
    const found = patterns.map((pattern) => pattern.exec(text)).find(Boolean);
    if (!found) continue;
    const lineAt = (place) => text.slice(0, place).split("\n").length - 1;
    const lines = text.split("\n").slice(lineAt(found.index), lineAt(found.index + found[0].length) + 1);
    const left = `[... ${lines.length - 2} lines left out ...]`;
    return fact("Cause", withCutsMarked((lines.length > CAUSE_LINES ? [lines[0], left, lines.at(-1)] : lines).join("\n")));
  }
  const sought = bug.entry.patterns.flatMap((pattern) => [" or ", element("code", {}, readable(pattern))]).slice(1);
  return fact("Cause", "not in the stored text. In a log, this bug's error reads ", ...sought);
}

function failureOf(outcome, unfolded) {
  const { signature, failure, bugs } = outcome;
  const causes = bugs.filter(([, state]) => SHOWN.includes(state)).map(([id]) => causeOf(outcome, BUGS.get(id)));
  return [
    signature && withCutsMarked(signature, failure ? "[more in the report]" : "[cut: the rest of the report was not stored]"),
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
    outcome.rerun && element("pre", { className: "rerun", title: "Runs this test alone" }, outcome.rerun.join(test.quoted)),
  );
}

function bugsOfRelease(rows, column, recipe) {
  const present = rows.filter((row) => PRESENT.includes(row.cell(column).states[0]));
  return present.map(({ bug, cell }) => {
    const more = recipe.length ? whatElse(bug, recipe, column) : null;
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
  const listed = had.filter((test) => !row.bugs || FAILING.includes(stateOf(test)));
  listed.sort((a, b) => worstFirst(stateOf(a), stateOf(b)));
  const absent = row.tests.filter((test) => !outcomeOf(test, column)).length;
  return [
    absent && element("p", {}, `This run lacks ${absent} of ${counted(row.tests.length, "test")}.`),
    ...listed.slice(0, PAGE).map((test) => aboutTest(test, column, row, listed.length === 1)),
    listed.length > PAGE && element("p", {}, `And ${listed.length - PAGE} more: search for one by its name.`),
  ];
}

function drawDetails(row, column, recipe) {
  const [state] = row.cell(column).states;
  const parts = [
    element("h2", { id: "title" }, row.bug ? bugLink(row.bug) : row.name),
    element("p", {}, data.runs[column].about),
    ...(row.bug ? [fact(signed(state), STATES.get(state)[1]), ...aboutBug(row.bug)] : []),
    ...testsOf(row, column),
    ...(row.bugs ? bugsOfRelease(row.bugs, column, recipe) : []),
  ];
  byId("inside").replaceChildren(...parts.filter(Boolean));
}
