// Which bugs a pasted error has the signs of: catalogue/matching.py, with the patterns of bugs/logs.py.
const pattern = remembered((source) => {
  const [, flags = "", rest] = source.match(/^(?:\(\?([ims]+)\))?([^]*)$/);
  return new RegExp(rest, flags);
});
const everywhere = (source) => new RegExp(source, "g");
const withoutRanks = (text) => text.replace(everywhere(data.logs.rank), " ").replace(/\s+/g, " ").trim();

function placesIn(text) {
  const frames = [...text.matchAll(everywhere(data.logs.frame))];
  const places = frames.flatMap(([, file, name]) => {
    const found = file.replaceAll("\\", "/").match(pattern(`^(?:${data.logs.library})`));
    return found ? [found[1] ?? found[2], name] : [];
  });
  return { places, isWhole: frames.length > 0 && text.includes(`${data.logs.header}:`) };
}

// From each bug to whether it is sure.
function matchesOf(pasted) {
  const text = withoutRanks(pasted);
  const message = text.slice(Math.max(text.search(pattern(data.logs.raised)), 0));
  const { places, isWhole } = placesIn(text);
  const found = data.bugs.flatMap((bug) =>
    (bug.entry?.signs ?? []).flatMap(({ match, where, hints, sure }) => {
      if (!pattern(match).test(message)) return [];
      const byFrames = Boolean(where) && places.some((place) => pattern(where).test(place));
      if (byFrames || !where) return [{ bug, byFrames, sure }];
      return hints && !isWhole ? [{ bug, byFrames, sure: false }] : [];
    }),
  );
  const sure = found.filter((one) => one.sure);
  const kept = [sure.filter((one) => one.byFrames), sure, found].find((some) => some.length) ?? [];
  const bugs = new Set(kept.sort((a, b) => b.byFrames - a.byFrames).map((one) => one.bug));
  return new Map([...bugs].map((bug) => [bug, sure.length > 0 && bugs.size === 1]));
}
