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
    rows: Math.max(PAGE, Number(given.get("rows")) || 0),
    open: given.get("open"),
    on: given.get("on"),
  };
}

function keepInAddress(view) {
  const pairs = [
    ["recipe", view.recipe.join(" ")],
    ...view.releases.map((name) => ["release", name]),
    ["search", view.search],
    ["verdict", view.verdict],
    ["differs", view.differs && "yes"],
    ["rows", view.rows > PAGE && view.rows],
    ["open", view.open],
    ["on", view.on],
  ];
  history.replaceState(null, "", `#${new URLSearchParams(pairs.filter(([, value]) => value))}`);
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
    rows: PAGE,
  };
}

function showInControls(view) {
  for (const id of ["recipe", "releases"]) {
    for (const box of boxesOf(id)) box.checked = view[id].includes(box.value);
  }
  byId("recipe").querySelector("span").textContent = view.recipe.join(" ") || "any";
  byId("releases").querySelector("span").textContent = `${view.releases.length || "all"} of ${data.runs.length}`;
  if (byId("search").value !== view.search) byId("search").value = view.search;
  byId("verdict").value = view.verdict;
  byId("differs").checked = view.differs;
}

function makeControls() {
  const box = (value, title = "") => element("label", { title }, element("input", { type: "checkbox", value }), value);
  byId("recipe").querySelector("div").append(...INGREDIENTS.map((word) => box(word, WORDS.get(word)?.otherwise)));
  byId("recipe").hidden = !INGREDIENTS.length;
  byId("recipe").open = matchMedia("(min-width: 50rem)").matches;
  byId("releases").querySelector("div").append(...data.runs.map((run) => box(nameOf(run))));
  for (const [state, [, meaning]] of STATES) {
    byId("verdict").append(element("option", {}, state));
    const term = element("dt", { className: classOf(state) }, signed(state));
    byId("legend").querySelector("dl").append(term, element("dd", {}, meaning));
  }
}
