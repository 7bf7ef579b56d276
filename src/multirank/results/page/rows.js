// From a view to the table's columns and rows. A row has a `key` for the address, a `name`, its
// `tests`, and `cell(column)`, which gives the `states` in it, worst first, and its `lines` of text.
const onDevices = (devices) => devices.map((device) => (device === "cuda" ? "GPU" : device)).join(" + ");

function tallyOf(tests, column) {
  const counts = new Map();
  const devices = new Set();
  for (const test of tests) {
    const outcome = outcomeOf(test, column);
    const state = outcome?.verdict ?? NOT_RUN;
    counts.set(state, (counts.get(state) ?? 0) + 1);
    if (outcome?.device && state !== "skipped") devices.add(outcome.device);
  }
  const ran = tests.length - (counts.get(NOT_RUN) ?? 0) - (counts.get("skipped") ?? 0);
  return { counts, ran, states: [...counts.keys()].sort(worstFirst), where: onDevices([...devices].sort()) };
}

function bugRow(bug, job, columns, isSure) {
  const cell = (column) => {
    const state = stateFor(bug, job, column);
    return { states: [state], lines: [signed(state), onDevices(bug.cells[column][1])] };
  };
  const more = job.recipe.length || job.models.length ? whatElse(bug, job) : [];
  // What it takes may differ between releases, as when each breaks other models.
  const each = more && job.recipe.length ? columns.map((column) => whatElse(bug, job, column)).filter(Boolean) : [];
  const conditions = more?.length ? [...new Set([...each, more].map((one) => one.join(", ")))] : [];
  return { key: `bug ${bug.id}`, name: bug.id, bug, more, conditions, isSure, tests: bug.tests, cell };
}

function combinationRow(name, tests) {
  const cell = remembered((column) => {
    const { counts, ran, states, where } = tallyOf(tests, column);
    const seen = states.filter((state) => state !== NOT_RUN);
    if (!seen.length) return { states, lines: [NOT_RUN] };
    const partial = ran < tests.length;
    const label = seen.map((state) => STATES.get(state)[0] + counts.get(state)).join(" ");
    return { states, partial, lines: [label, partial && `ran ${ran} of ${tests.length}`, where] };
  });
  return { key: `combination ${name}`, name, tests, cell };
}

const bugsMet = (outcome) =>
  outcome.bugs.filter(([, state]) => state === outcome.verdict && !["passed", "skipped", "new"].includes(state));

function testRow(test) {
  const cell = (column) => {
    const outcome = outcomeOf(test, column);
    if (!outcome) return { states: [NOT_RUN], lines: [NOT_RUN] };
    const bugs = bugsMet(outcome).map(([id]) => id.split("/").pop());
    return { states: [outcome.verdict], lines: [signed(outcome.verdict), ...bugs, tallyOf([test], column).where] };
  };
  return { key: `test ${test.id}`, name: test.id.replace(/^[^:]*\//, ""), tests: [test], cell };
}

const shortName = ({ id }) => id.split("/").pop();

// Of the chosen bugs and tests. With `job`, it leads with whether that works.
function summaryRow(bugs, tests, job) {
  const cell = remembered((column) => {
    const states = bugs.map((row) => row.cell(column).states[0]).filter((state) => PRESENT.includes(state));
    const unseen = states.filter((state) => state === IN_RANGE).length;
    const { counts, ran, states: verdicts } = tallyOf(tests, column);
    const sum = (some) => some.reduce((total, state) => total + (counts.get(state) ?? 0), 0);
    const { partial, complete, device } = data.runs[column];
    const tally = [
      sum(FAILING) && `\u2717 ${counted(sum(FAILING), "test")} failing`,
      ran ? `${sum(["known"])} of ${counted(ran, "test")} met a bug` : "no test ran",
      onDevices([device]),
    ];
    if (!job) {
      const first = states.length ? counted(states.length, "bug") : ran && !sum(FAILED) ? "no known bug" : "";
      const lines = [first, unseen && `${unseen} of them not run`, ...tally].filter(Boolean);
      return { states: [...states, ...verdicts, NOT_RUN].sort(worstFirst), partial: partial || !complete, lines };
    }
    const found = standing(job, column);
    const [state] = STANDINGS.get(found.state);
    const isSilent = found.tests.length && found.tests.every((test) => outcomeOf(test, column).size);
    const others = bugs.filter((row) => !found.bugs.includes(row.bug) && PRESENT.includes(row.cell(column).states[0]));
    const lines = [
      `${STATES.get(state)[0]} ${found.state}`.trim(),
      isSilent && "wrong numbers, silently",
      ...found.bugs.flatMap((bug) => [shortName(bug), whatElse(bug, job, column)?.join(", ")]),
      ran && others.length && `${counted(others.length, "bug")} if you add more`,
      ...tally,
    ];
    return { states: [sum(FAILING) ? verdicts[0] : state], standing: found, lines };
  });
  const name = job ? [job.recipe.join(" "), ...job.models.slice(0, 1)].join(" with ") + ", and nothing more" : "Summary";
  return { key: "summary", name, bugs, tests, cell };
}

const essence = remembered((outcome) =>
  JSON.stringify([outcome.verdict, bugsMet(outcome).map(([id]) => id), outcome.gist]),
);
const varies = (values) => new Set(values).size > 1;

// A run that lacks a test says nothing of it, so that alone is no difference. Nor is the device,
// between a run on GPUs and one on CPU.
function testDiffers(test, columns) {
  const outcomesIn = (some) => some.map((column) => outcomeOf(test, column)).filter(Boolean);
  const outcomes = outcomesIn(columns);
  const sizes = outcomes.map(({ size }) => size).filter(Boolean);
  const onGpus = outcomesIn(columns.filter((column) => data.runs[column].device === "cuda"));
  return (
    varies(outcomes.map(essence)) ||
    varies(onGpus.map(({ device }) => device)) ||
    (sizes.length > 1 && Math.max(...sizes) / Math.min(...sizes) >= data.growth - 1e-9)
  );
}

function bugDiffers(row, columns) {
  const kind = (state) => (FAILING.includes(state) ? state : PRESENT.includes(state));
  return varies(columns.map((column) => kind(row.cell(column).states[0])));
}

function combinationsOf(tests) {
  const groups = new Map();
  for (const test of tests.filter(({ features }) => features.length)) {
    const name = test.features.join(" + ");
    (groups.get(name) ?? groups.set(name, []).get(name)).push(test);
  }
  return [...groups.keys()].sort().map((name) => combinationRow(name, groups.get(name)));
}

function tableOf(view) {
  const chosen = (run) => (view.releases.length ? view.releases.includes(nameOf(run)) : view.all || run.main);
  const columns = [...data.runs.keys()].filter((column) => chosen(data.runs[column]));
  const found = searchFor(view.search);
  const job = jobOf(view.recipe, found.models);
  const tests = data.tests.filter((test) => fits(test, job) && found.test(test));
  const bugs = [...new Set([...(found.matches?.keys() ?? []), ...data.bugs])]
    .filter(found.bug)
    .map((bug) => bugRow(bug, job, columns, found.matches?.get(bug)))
    .filter((row) => row.more);
  if (job.recipe.length && !found.matches) bugs.sort(nearestFirst(job));
  const isJob = found.isJob && job.recipe.length && WORDS.size;
  const differing = view.differs && new Set(tests.filter((test) => testDiffers(test, columns)));
  const differs = (row) => (row.bug ? bugDiffers(row, columns) : row.tests.some((test) => differing.has(test)));
  const has = (row) => columns.some((column) => row.cell(column).states.includes(view.verdict));
  const kept = (rows) => rows.filter((row) => (!view.differs || differs(row)) && (!view.verdict || has(row)));
  const inSome = (test) => !differing.has(test) && varies(columns.map((column) => test.cells[column] < 0));
  return {
    columns,
    job,
    isError: Boolean(found.matches),
    summary: isJob || bugs.length + tests.length ? [summaryRow(bugs, tests, isJob && job)] : [],
    bugs: kept(bugs),
    combinations: kept(combinationsOf(tests)),
    tests: kept(tests.map(testRow)),
    uncompared: view.differs ? tests.filter(inSome).length : 0,
  };
}
