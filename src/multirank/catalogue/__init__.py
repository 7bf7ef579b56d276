"""The reports as a whole: their catalogue, the questions put to it, and proving a new one."""
