// The view is what the reader chose. The address holds it, and the controls show it.
const PAGE = 100;

function viewOfAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const releases = given.getAll("release");
  const words = (given.get("recipe") ?? "").split(/[\s,]+/);
  const verdict = given.get("verdict");
  return {
    recipe: INGREDIENTS.filter((word) => words.includes(word)),
    releases: data.runs.map(nameOf).filter((name) => releases.includes(name)),
    gone: releases.filter((name) => !data.runs.some((run) => nameOf(run) === name)),
    search: given.get("search") ?? "",
    verdict: STATES.has(verdict) ? verdict : "",
    differs: given.has("differs"),
    all: given.has("all"),
    report: given.get("report"),
    rows: Math.max(PAGE, Number(given.get("rows")) || 0),
    open: given.get("open"),
    on: given.get("on"),
  };
}

// With `isStep`, Back returns from it.
function keepInAddress(view, isStep = false) {
  const pairs = [
    ["recipe", view.recipe.join(" ")],
    ...view.releases.map((name) => ["release", name]),
    ["search", view.search],
    ["verdict", view.verdict],
    ["differs", view.differs && "yes"],
    ["all", view.all && "yes"],
    ["report", view.report],
    ["rows", view.rows > PAGE && view.rows],
    ["open", view.open],
    ["on", view.on],
  ];
  const address = `#${new URLSearchParams(pairs.filter(([, value]) => value))}`;
  if (isStep) history.pushState({ steps: (history.state?.steps ?? 0) + 1 }, "", address);
  else history.replaceState(null, "", address);
}

const boxesOf = (id) => [...byId(id).querySelectorAll("input")];

function viewOfControls() {
  const ticked = (id) => boxesOf(id).filter((box) => box.checked).map((box) => box.value);
  return {
    recipe: ticked("recipe"),
    releases: ticked("releases"),
    gone: [],
    search: byId("search").value,
    verdict: byId("verdict").value,
    differs: byId("differs").checked,
    all: byId("all").checked,
    rows: PAGE,
  };
}

function showInControls(view) {
  for (const id of ["recipe", "releases"]) {
    for (const box of boxesOf(id)) box.checked = view[id].includes(box.value);
  }
  byId("recipe").querySelector("span").textContent = view.recipe.join(" ") || "any";
  const meanings = view.recipe.filter((word) => WORDS.has(word)).map((word) => `${word}: ${WORDS.get(word).meaning}`);
  byId("ticked").replaceChildren(...prose(meanings.join("; ")));
  byId("all").checked = view.all;
  if (byId("search").value !== view.search) byId("search").value = view.search;
  byId("verdict").value = view.verdict;
  byId("differs").checked = view.differs;
}

function makeControls() {
  const box = (value, title = "") => element("label", { title }, element("input", { type: "checkbox", value }), value);
  const kindOf = (word) => WORDS.get(word)?.kind ?? "other";
  for (const kind of new Set(INGREDIENTS.map(kindOf))) {
    const words = INGREDIENTS.filter((word) => kindOf(word) === kind);
    const boxes = words.map((word) => box(word, WORDS.get(word)?.meaning));
    byId("recipe").querySelector("div").append(element("fieldset", {}, element("legend", {}, kind), ...boxes));
  }
  for (const [word, { meaning }] of WORDS) byId("glossary").append(element("dt", {}, word), element("dd", {}, ...prose(meaning)));
  byId("all").parentElement.hidden = data.runs.every((run) => run.main);
  byId("recipe").hidden = !INGREDIENTS.length;
  byId("recipe").open = matchMedia("(min-width: 50rem)").matches;
  byId("releases").querySelector("div").append(...data.runs.map((run) => box(nameOf(run))));
  for (const [word, [state, meaning]] of WORDS.size ? [...STANDINGS].slice(0, -1) : []) {
    byId("legend").querySelector("dl").append(element("dt", { className: classOf(state) }, word), element("dd", {}, meaning));
  }
  for (const [state, [, meaning]] of STATES) {
    byId("verdict").append(element("option", {}, state));
    const term = element("dt", { className: classOf(state) }, signed(state));
    byId("legend").querySelector("dl").append(term, element("dd", {}, meaning));
  }
}
