"""The reports as a whole: listing them, starting a new one, and proving it."""
