"""The questions put to the known bugs, by recipe, version or log; and storing their catalogue."""
