"use strict";
// The data, the states that a cell can have, and making elements.
// Text from results only ever becomes text nodes, never markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const BUGS = new Map(data.bugs.map((bug) => [bug.id, bug]));

const IN_RANGE = "in range, not run";
const OTHER_RECIPES = "other recipes";
const NOT_RUN = "not run";
// What the summary says of a job, and the state whose sign and colour that has.
const STANDINGS = new Map([
  ["works", ["passed", "a test with these ingredients passed, and no known bug meets every such job"]],
  ["fails", ["known", "the job fails with nothing more than these ingredients"]],
  ["could not be tested", ["skipped", "every test with these ingredients was skipped"]],
  [NOT_RUN, [NOT_RUN, "no test shows the job to work, and no bug shows it to fail"]],
]);
// Worst first: the sign, and what it means.
const STATES = new Map([
  ["regressed", ["\u2717", "a known failure, outside its range"]],
  ["changed", ["\u2717", "in a bug's range, with another failure"]],
  ["new", ["\u2717", "a failure that no bug explains"]],
  ["fixed", ["\u2191", "passes inside a bug's range"]],
  ["error", ["\u2717", "the test could not be set up"]],
  ["known", ["\u25B2", "fails with a known bug"]],
  ["masked", ["?", "in the bug's range, but another bug gets there first"]],
  [IN_RANGE, ["\u25B3", "expect the bug: these versions are in its range, but no test of it ran"]],
  ["unconfirmed", ["\u2713?", "passes in a range proven on another device"]],
  ["passed", ["\u2713", "works"]],
  ["out of range", ["\u25CB", "these versions are outside the bug's range, but another bug stops its tests"]],
  [OTHER_RECIPES, ["\u25CB", "these versions have the bug, but not with the ingredients or the model that you chose"]],
  ["skipped", ["\u2298", "could not run here"]],
  [NOT_RUN, ["", "no test ran; for a bug, the versions are in no known range"]],
]);
const RANK = new Map([...STATES.keys()].map((state, rank) => [state, rank]));
const FAILING = ["regressed", "changed", "new", "fixed", "error"];
const SHOWN = ["known", "regressed"];
const FAILED = ["known", ...FAILING.filter((state) => state !== "fixed")];
const PRESENT = [...SHOWN, "masked", IN_RANGE];

const worstFirst = (a, b) => RANK.get(a) - RANK.get(b);
const signed = (state) => `${STATES.get(state)[0]} ${state}`.trim();
const classOf = (state) => state.replace(/\W+/g, "-");
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const outcomeOf = (test, column) => data.outcomes[test.cells[column]];
const nameOf = (run) => run.heading.join(", ");

function remembered(compute) {
  const known = new Map();
  return (key) => (known.has(key) ? known : known.set(key, compute(key))).get(key);
}

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

// The catalogue's sentences put code between backticks.
function prose(text) {
  return text.split("`").map((part, place) => (place % 2 ? element("code", {}, part) : part));
}

function bugLink(bug, properties = {}) {
  const name = bug.id.split(/(?<=\/)|(?=#)/).flatMap((part) => [part, element("wbr")]);
  // The page holds the text of an unreported bug, so that it opens wherever the page is served.
  if (bug.report) return element("a", { href: `#${new URLSearchParams({ report: bug.id })}`, report: bug.id, ...properties }, ...name);
  return bug.link ? element("a", { href: bug.link, ...properties }, ...name) : element("span", {}, ...name);
}

for (const bug of data.bugs) bug.tests = [];
for (const test of data.tests) {
  test.outcomes = [...new Set(test.cells)].map((number) => data.outcomes[number]).filter(Boolean);
  test.bugs = [...new Set(test.outcomes.flatMap((outcome) => outcome.bugs.map(([id]) => BUGS.get(id))))];
  test.words = test.words.split(" ").filter(Boolean);
  if (!test.whole) test.words.push(...test.features);
  for (const bug of test.bugs) bug.tests.push(test);
}
