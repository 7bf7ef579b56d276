"use strict";
// Text from results only ever becomes text nodes, never markup.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const PAGE = 100;
const NOT_RUN = "not run";
// Worst first: the sign, and what it means.
const VERDICTS = new Map([
  ["regressed", ["\u2717", "a known failure, outside its range"]],
  ["changed", ["\u2717", "in a bug's range, with another failure"]],
  ["new", ["\u2717", "a failure that no bug explains"]],
  ["fixed", ["\u2191", "passes inside a bug's range"]],
  ["error", ["\u2717", "the test could not be set up"]],
  ["known", ["\u25B2", "fails with a known bug"]],
  ["masked", ["?", "another bug gets there first"]],
  ["unconfirmed", ["\u2713?", "passes in a range proven on another device"]],
  ["passed", ["\u2713", "works"]],
  ["skipped", ["\u2298", "could not run here"]],
]);
const RANK = new Map([...VERDICTS.keys()].map((verdict, rank) => [verdict, rank]));
let limit = PAGE;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function bugLink(id) {
  const link = data.links[id];
  return link.startsWith("https://github.com/") ? element("a", { href: link }, id) : id;
}

function chosenTests() {
  const features = [...byId("features").querySelectorAll(":checked")].map((box) => box.value);
  const words = byId("words").value.toLowerCase().split(/\s+/).filter(Boolean);
  return data.tests.filter(
    (test) =>
      features.every((feature) => test.features.includes(feature)) &&
      words.every((word) => test.searched.includes(word)),
  );
}

// A row is a label and some tests. With `bug`, it shows what those tests say of that bug.
function verdictIn(row, outcome) {
  return row.bug ? outcome.bugs.find(([id]) => id === row.bug)?.[1] : outcome.verdict;
}

function summarise(row, column) {
  const tally = new Map();
  const devices = new Set();
  for (const test of row.tests) {
    const outcome = data.outcomes[test.cells[column]];
    const verdict = outcome && verdictIn(row, outcome);
    if (!verdict) continue;
    tally.set(verdict, (tally.get(verdict) ?? 0) + 1);
    if (outcome.device && verdict !== "skipped") devices.add(outcome.device);
  }
  if (row.bug && tally.has("passed")) tally.delete("masked");
  const verdicts = [...tally.keys()].sort((a, b) => RANK.get(a) - RANK.get(b));
  return { verdicts, tally, devices: [...devices].sort() };
}

function cell(row, column) {
  const { verdicts, tally, devices } = summarise(row, column);
  if (!verdicts.length) return element("td", { className: "absent" }, NOT_RUN);
  const sign = (verdict) => VERDICTS.get(verdict)[0];
  const label = row.counted
    ? verdicts.map((verdict) => sign(verdict) + tally.get(verdict)).join(" ")
    : `${sign(verdicts[0])} ${verdicts[0]}`;
  const title = verdicts.map((verdict) => `${tally.get(verdict)} ${verdict}`).join(", ");
  const where = devices.map((device) => (device === "cuda" ? "GPU" : device)).join(" + ");
  const button = element("button", { type: "button", title }, label, element("small", {}, where));
  button.onclick = () => open(row, column);
  const className = verdicts[0] + (devices.join() === "cuda" ? " cuda" : "");
  return element("td", { className }, button);
}

function open(row, column) {
  const results = row.tests
    .map((test) => [test, data.outcomes[test.cells[column]]])
    .filter(([, outcome]) => outcome && verdictIn(row, outcome))
    .sort(([, a], [, b]) => RANK.get(verdictIn(row, a)) - RANK.get(verdictIn(row, b)));
  const articles = results.slice(0, PAGE).map(([test, outcome]) => {
    const device = outcome.device ? ` on ${outcome.device}` : "";
    const article = element("article", {}, element("b", {}, outcome.verdict + device), " ", test.id);
    for (const [id, verdict, range] of outcome.bugs) {
      article.append(element("div", {}, bugLink(id), ` (${range}): ${verdict}`));
    }
    if (outcome.text) article.append(element("pre", {}, outcome.text));
    if (outcome.rerun) article.append(element("pre", {}, outcome.rerun.replace("{}", () => test.quoted)));
    return article;
  });
  if (results.length > PAGE) articles.push(`And ${results.length - PAGE} more: narrow the filters.`);
  const about = element("p", {}, data.runs[column].about);
  byId("inside").replaceChildren(element("h2", {}, row.name), about, ...articles);
  byId("details").showModal();
}

function groups(tests, namesOf) {
  const found = new Map();
  for (const test of tests) {
    for (const name of namesOf(test)) {
      if (!found.has(name)) found.set(name, []);
      found.get(name).push(test);
    }
  }
  return [...found].sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }));
}

function shows(row, wanted) {
  return data.runs.some((_, column) => {
    const { verdicts } = summarise(row, column);
    return wanted === NOT_RUN ? !verdicts.length : verdicts.includes(wanted);
  });
}

function section(title, rows) {
  if (!rows.length) return [];
  const heading = element("tr", {}, element("th", { colSpan: data.runs.length + 1 }, title));
  const line = (row) => {
    const className = row.bug || row.counted ? "" : "test";
    const head = element("th", { scope: "row", className }, row.bug ? bugLink(row.bug) : row.name);
    return element("tr", {}, head, ...data.runs.map((_, column) => cell(row, column)));
  };
  return [heading, ...rows.map(line)];
}

function draw() {
  const chosen = chosenTests();
  const wanted = byId("verdict").value;
  const keep = (rows) => (wanted ? rows.filter((row) => shows(row, wanted)) : rows);
  const bugs = groups(chosen, (test) => test.bugs).map(([name, tests]) => ({ name, tests, bug: name }));
  const recipe = (test) => (test.features.length ? [test.features.join(" + ")] : []);
  const recipes = groups(chosen, recipe).map(([name, tests]) => ({ name, tests, counted: true }));
  const tests = keep(chosen.map((test) => ({ name: test.id.split("/").pop(), tests: [test] })));
  byId("body").replaceChildren(
    ...section("Bugs", keep(bugs)),
    ...section("Combinations", keep(recipes)),
    ...section("Tests", tests.slice(0, limit)),
  );
  byId("count").textContent = `${tests.length} of ${data.tests.length} tests`;
  byId("more").hidden = tests.length <= limit;
}

function start() {
  for (const test of data.tests) {
    const outcomes = [...new Set(test.cells)].map((number) => data.outcomes[number]).filter(Boolean);
    test.bugs = [...new Set(outcomes.flatMap((outcome) => outcome.bugs.map(([id]) => id)))];
    test.searched = [test.id, ...test.bugs].join(" ").toLowerCase();
  }
  for (const value of [...new Set(data.tests.flatMap((test) => test.features))].sort()) {
    byId("features").append(element("label", {}, element("input", { type: "checkbox", value }), value), " ");
  }
  for (const [verdict, [sign, meaning]] of VERDICTS) {
    byId("verdict").append(element("option", {}, verdict));
    byId("legend").append(element("span", { className: verdict, title: meaning }, `${sign} ${verdict}`));
  }
  byId("verdict").append(element("option", {}, NOT_RUN));
  const heads = data.runs.map((run) =>
    element(
      "th",
      { scope: "col", title: run.about },
      run.torch ?? "no torch",
      element("small", {}, run.torchao ? `ao ${run.torchao}` : "no ao"),
      element("small", { className: run.device === "cuda" ? "cuda" : "" }, run.device === "cuda" ? "GPU" : run.device),
      element("small", {}, run.complete ? "" : "incomplete"),
    ),
  );
  byId("head").append(element("tr", {}, element("th", {}, "torch"), ...heads));
  byId("filters").onsubmit = (event) => event.preventDefault();
  byId("filters").oninput = () => {
    limit = PAGE;
    draw();
  };
  byId("more").onclick = () => {
    limit += 5 * PAGE;
    draw();
  };
  draw();
}

start();
