// Finds bugs and tests by words, by a report's URL, or by an error as it was pasted from a log.
const SENTENCE = 4; // From this many words, a query may be an error, whose numbers differ from ours.
const RARE_NAME = /\w{20,}/g; // One line of a long error may hold no more of a bug's pattern than this.

const flat = (text) => text.toLowerCase().replace(/\[rank\d+\]:/g, " ").replace(/\s+/g, " ").trim();
const withoutNumbers = (text) => text.replace(/0x[0-9a-f]+|\d+/g, "0");

// A pattern, roughly as the text that it matches.
const readable = (pattern) =>
  pattern.replace(/^\(\?\w+\)/, "").replace(/(?<!\\)(\.|\\[dwsS])[*+]\??/g, " \u2026 ").replace(/\\(\W)/g, "$1");

function remembered(compute) {
  const known = new Map();
  return (key) => known.get(key) ?? known.set(key, compute(key)).get(key);
}

const textOfOutcome = remembered((outcome) => flat([outcome.signature, outcome.failure, outcome.skip].join(" ")));
const gistOfOutcome = remembered((outcome) => withoutNumbers(textOfOutcome(outcome)));
const startOfOutcome = remembered((outcome) => withoutNumbers(flat(outcome.signature ?? "")));
const textOfBug = remembered(({ id, link, entry }) => {
  const patterns = entry?.patterns.map(readable);
  return flat([id, link, entry?.breaks, entry?.workaround, entry?.aliases, patterns].flat().join(" "));
});

// Python's patterns, as far as they are JavaScript's too. One that is not finds nothing.
const patternsOf = remembered((bug) =>
  (bug.entry?.patterns ?? []).flatMap((pattern) => {
    const [, flags = "", rest] = pattern.match(/^(?:\(\?([ims]+)\))?([^]*)$/);
    try {
      return [new RegExp(rest, flags)];
    } catch {
      return [];
    }
  }),
);

function searchFor(query) {
  const text = flat(query);
  if (!text) return { bug: () => true, test: () => true };
  const report = text.match(/^(?:\S*github\.com\/)([^/\s]+\/[^/\s]+)\/(?:issues|pull)\/(\d+)\S*$/);
  if (report) {
    const named = (id) => id.toLowerCase() === `${report[1]}#${report[2]}`;
    const bug = ({ id, entry }) => named(id) || Boolean(entry?.aliases.some(named));
    return { bug, test: (test) => test.bugs.some(bug) };
  }
  const words = text.split(" ");
  const gist = withoutNumbers(text);
  const hasWords = (...texts) => words.every((word) => texts.some((one) => one.includes(word)));
  const isError = remembered((outcome) => {
    if (hasWords(textOfOutcome(outcome))) return true;
    if (words.length < SENTENCE) return false;
    const start = startOfOutcome(outcome);
    return gistOfOutcome(outcome).includes(gist) || (start.split(" ").length >= SENTENCE && gist.includes(start));
  });
  const isNamed = remembered(
    (bug) =>
      hasWords(textOfBug(bug)) ||
      patternsOf(bug).some((pattern) => pattern.test(query)) ||
      (bug.entry?.patterns.join(" ").match(RARE_NAME) ?? []).some((name) => query.includes(name)),
  );
  const shows = (outcome, bug) => outcome.bugs.some(([id, state]) => id === bug.id && SHOWN.includes(state));
  const isCalled = (test, ...bugs) => hasWords(test.id.toLowerCase(), ...bugs.map((bug) => bug.id.toLowerCase()));
  return {
    bug: (bug) =>
      isNamed(bug) ||
      bug.tests.some((test) => isCalled(test, bug) || test.outcomes.some((one) => shows(one, bug) && isError(one))),
    test: (test) => isCalled(test, ...test.bugs) || test.bugs.some(isNamed) || test.outcomes.some(isError),
  };
}
