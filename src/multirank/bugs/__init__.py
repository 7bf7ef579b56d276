"""A known bug as data: its marker, its ranges, its stored entry, and the verdicts."""
