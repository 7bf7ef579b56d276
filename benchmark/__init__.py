"""The launcher against its peers, on the same test bodies and in one run. See docs/internals.md."""
