// Which bugs a recipe can meet: the rules of recipe.py and bugs/entries.py, as `multirank bugs --recipe` has them.
const WORDS = new Map(Object.entries(data.words));
const INGREDIENTS = [...new Set([...WORDS.keys(), ...data.tests.flatMap((test) => test.features).sort()])];

function completed(given) {
  const found = new Set(given);
  const split = (names) => names.split(" ").filter(Boolean);
  for (let count = 0; count < found.size; ) {
    count = found.size;
    for (const word of [...found].map((name) => WORDS.get(name)).filter(Boolean)) {
      const isOff = split(word.unless).some((name) => given.includes(name));
      if (!isOff && split(word.beside).every((name) => found.has(name))) split(word.implies).forEach((name) => found.add(name));
    }
  }
  return found;
}

const lacksParallelism = (given) =>
  given.length && WORDS.size && !data.parallelisms.some((word) => completed(given).has(word));
const hasAll = (test, given) => given.every((word) => test.words.includes(word));

// What more it takes to meet the bug, or null if the recipe cannot. With `column`, on that run's versions.
function whatElse(bug, given, column) {
  const recipe = completed(given);
  if (!bug.entry) {
    // Nothing says what it needs, so it needs at most what all of its tests have.
    const shared = bug.tests[0].features.filter((word) => bug.tests.every((test) => test.features.includes(word)));
    return shared.every((word) => recipe.has(word)) || bug.tests.some((test) => hasAll(test, given)) ? [] : null;
  }
  let shortest = null;
  for (const way of bug.entry.ways) {
    if (column !== undefined && !way.holds[column]) continue;
    const lacking = way.needs.filter((choice) => !choice.some((word) => recipe.has(word)));
    const more = lacking.map(([word]) => WORDS.get(word)?.otherwise);
    if (!more.every(Boolean) || (recipe.has("nosp") && lacking.some(([word]) => word === "sp"))) continue;
    if (way.provided) more.push(way.provided);
    if (!shortest || more.length < shortest.length) shortest = more;
  }
  return shortest;
}

function stateFor(bug, given, column) {
  const [state] = bug.cells[column];
  const inRange = PRESENT.includes(state) && state !== "regressed" && bug.entry?.ways.some((way) => way.holds[column]);
  return given.length && inRange && !whatElse(bug, given, column) ? OTHER_RECIPES : state;
}
