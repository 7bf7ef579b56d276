// What a job meets, as `multirank bugs` has it: the rules of recipe.py, bugs/entries.py, jobs.py and
// families.py. A job is the ticked `recipe`, its `words` with all that they imply, and its `models`.
const FAMILIES = new Map(Object.entries(data.families));
const WORDS = new Map(Object.entries(data.words));
const INGREDIENTS = [...new Set([...WORDS.keys(), ...data.tests.flatMap((test) => test.features).sort()])];

function completed(ticked) {
  const given = ticked.filter((word) => !(ticked.includes("mixed") && ["bf16", "fp32"].includes(word)));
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

const jobOf = (recipe, models) => ({ recipe, words: completed(recipe), models });
const lacksParallelism = ({ recipe, words }) => recipe.length && WORDS.size && !data.parallelisms.some((word) => words.has(word));
const hasAll = (test, words) => [...words].every((word) => test.words.includes(word));
const isOfModel = (test, { models }) => !models.length || models.includes(test.model);
const isNamedBy = (way, { models }) => way.models.some((model) => models.includes(model));
const isOwnOf = (way, job) => isNamedBy(way, job) || (job.models.includes("llama") && way.needs.some((choice) => `${choice}` === "llama"));
const fits = (test, job) => isOfModel(test, job) && hasAll(test, job.recipe.filter((word) => job.words.has(word)));

function familyOf(name) {
  const parts = name.replace(new RegExp(data.names.noise, "g"), " ").match(/[a-z]+|\d+/g) ?? [];
  const runs = parts.flatMap((_, start) => parts.slice(start).map((_, more) => parts.slice(start, start + more + 1).join("")));
  const [key] = runs.filter((run) => FAMILIES.has(run)).sort((a, b) => b.length - a.length);
  return new RegExp(data.names.sparse).test(name) && FAMILIES.has(`${key}moe`) ? `${key}moe` : key;
}

function whatElseOfWay(way, job) {
  const isNamed = isNamedBy(way, job);
  const has = (word) => job.words.has(word) || (word === "moe" && isNamed) || (word === "llama" && job.models.includes(word));
  const lacking = way.needs.filter((choice) => !choice.some(has)).map(([word]) => word);
  const more = lacking.map((word) => WORDS.get(word)?.otherwise);
  if (!more.every(Boolean) || (job.words.has("nosp") && lacking.includes("sp"))) return null;
  if (job.models.length && !isNamed && (way.models.length || lacking.includes("llama"))) return null;
  return way.provided && !isNamed ? [...more, way.provided] : more;
}

// What more it takes to meet the bug, or null if the job cannot. With `column`, on that run's versions.
function whatElse(bug, job, column) {
  if (!bug.entry) {
    // Nothing says what it needs, so it needs at most what all of its tests have.
    const shared = bug.tests[0].features.filter((word) => bug.tests.every((test) => test.features.includes(word)));
    return shared.every((word) => job.words.has(word)) || bug.tests.some((test) => fits(test, job)) ? [] : null;
  }
  const ways = bug.entry.ways.filter((way) => column === undefined || way.holds[column]);
  if (!job.recipe.length) return !job.models.length || ways.some((way) => isOwnOf(way, job)) ? [] : null;
  return ways.map((way) => whatElseOfWay(way, job)).filter(Boolean).sort((a, b) => a.length - b.length)[0] ?? null;
}

function nearestFirst(job) {
  const share = (choice) => (choice.some((word) => job.words.has(word)) ? Math.floor(60 / choice.length) : 0);
  const shared = ({ entry }) => Math.max(0, ...(entry?.ways ?? []).map((way) => way.needs.reduce((sum, one) => sum + share(one), 0)));
  const ended = ({ bug }) => Boolean(bug.entry?.ended);
  return (a, b) => Boolean(a.more.length) - Boolean(b.more.length) || shared(b.bug) - shared(a.bug) || ended(a) - ended(b) || a.more.length - b.more.length;
}

function stateFor(bug, job, column) {
  const [state] = bug.cells[column];
  const inRange = PRESENT.includes(state) && state !== "regressed" && bug.entry?.ways.some((way) => way.holds[column]);
  return inRange && !whatElse(bug, job, column) ? OTHER_RECIPES : state;
}

function isPlain(test, job) {
  const addsNothing = (word) => job.words.has(word) || data.plain.includes(word) || (word === "moe" && job.models.length);
  return test.whole && (job.models.length || ["", "llama"].includes(test.model)) && test.words.every(addsNothing);
}

// Whether the job, with nothing more, works in a run; and if it fails, the bugs and the tests that say so.
function standing(job, column) {
  const isReal = (test) => !data.simulated.some((word) => test.words.includes(word));
  const tests = data.tests.filter((test) => outcomeOf(test, column) && isReal(test) && isOfModel(test, job) && hasAll(test, job.words));
  const ran = tests.filter((test) => outcomeOf(test, column).verdict !== "skipped");
  const hasFailed = (test) => FAILED.includes(outcomeOf(test, column).verdict);
  const plain = ran.filter((test) => isPlain(test, job));
  const certain = data.bugs.filter((bug) => bug.entry && whatElse(bug, job, column)?.length === 0);
  if (tests.length && !ran.length) return { state: "could not be tested", bugs: [], tests };
  const shown = plain.flatMap((test) => outcomeOf(test, column).bugs.filter(([, state]) => SHOWN.includes(state)));
  const met = [...new Set(shown.map(([id]) => BUGS.get(id)))];
  const hasItsIngredients = ({ entry }) => entry?.ways.some((way) => way.needs.every((one) => one.some((word) => job.words.has(word))));
  const isChance = !met.every(hasItsIngredients) && !ran.every(hasFailed);
  if (certain.length || (plain.length && plain.every(hasFailed) && !isChance)) {
    return { state: "fails", bugs: certain.length ? certain : met, tests: plain.filter(hasFailed) };
  }
  return { state: ran.every(hasFailed) ? NOT_RUN : "works", bugs: [], tests: [] };
}
