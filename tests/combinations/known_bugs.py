"""The upstream bugs that the grid meets, each on the fewest ingredients that show it."""

RULES = ()
