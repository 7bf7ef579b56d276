// A query is a report's URL, an error as it was pasted, a model's name, or words.
const MOST_WORDS_OF_A_NAME = 5;
const OF_ANY_MODEL = /^(v?[\d.]+[bm]?|a\d+b|\d+x\d+b|instruct|chat|base|it|mini|scout|maverick|meta|moe)$/;

const flat = (text) => withoutRanks(text).toLowerCase();
const textOfOutcome = remembered((outcome) => flat([outcome.signature, outcome.failure, outcome.skip].join(" ")));
const textOfBug = remembered(({ id, link, entry }) => {
  const conditions = entry?.ways.map((way) => [way.needs, way.provided]);
  return flat([id, link, entry?.breaks, entry?.workaround, entry?.aliases, conditions].flat(4).join(" "));
});

// The architectures, if the words are the name of a model and nothing else.
function modelsOf(words) {
  const isOfATest = (word) => /test_|::|\[|#/.test(word) || data.parallelisms.some((one) => word.startsWith(`${one}-`));
  const key = words.length <= MOST_WORDS_OF_A_NAME && !words.some(isOfATest) && familyOf(words.join(" "));
  if (!key) return [];
  const isOfTheName = (word) => OF_ANY_MODEL.test(word) || word.split(/[\W_\d]+/).some((part) => part.length > 1 && key.includes(part));
  return words.every(isOfTheName) ? FAMILIES.get(key) : [];
}

// Gives `bug` and `test`, which say whether one is found. `matches` is there for an error.
function searchFor(query) {
  const text = flat(query);
  const report = text.match(/^(?:\S*github\.com\/)([^/\s]+\/[^/\s]+)\/(?:issues|pull)\/(\d+)\S*$/);
  if (report) {
    const named = (id) => id.toLowerCase() === `${report[1]}#${report[2]}`;
    const bug = ({ id, entry }) => named(id) || Boolean(entry?.aliases.some(named));
    return { models: [], bug, test: (test) => test.bugs.some(bug) };
  }
  const quotes = remembered((outcome) => textOfOutcome(outcome).includes(text));
  const shows = (outcome, bug) => outcome.bugs.some(([id, state]) => id === bug.id && SHOWN.includes(state));
  const isQuoted = (bug) => bug.tests.some((test) => test.outcomes.some((one) => shows(one, bug) && quotes(one)));
  const matches = matchesOf(query);
  if (matches.size || pattern(data.logs.raised).test(withoutRanks(query))) {
    // Another project's bugs have no signs, so they are known by what their tests printed.
    const bug = remembered((one) => (one.entry ? matches.has(one) : isQuoted(one)));
    const isUnexplained = (outcome) => outcome.verdict !== "known" && quotes(outcome);
    return { models: [], matches, bug, test: (test) => test.bugs.some(bug) || test.outcomes.some(isUnexplained) };
  }
  const words = text.split(" ").filter(Boolean);
  const models = modelsOf(words);
  if (models.length || !words.length) return { models, isJob: true, bug: () => true, test: () => true };
  const hasWords = (...texts) => words.every((word) => texts.some((one) => one.toLowerCase().includes(word)));
  const isNamed = remembered((bug) => hasWords(textOfBug(bug)));
  return {
    models,
    bug: (bug) => isNamed(bug) || isQuoted(bug) || bug.tests.some((test) => hasWords(test.id, bug.id)),
    test: (test) => hasWords(test.id, ...test.bugs.map(({ id }) => id)) || test.bugs.some(isNamed) || test.outcomes.some(quotes),
  };
}
