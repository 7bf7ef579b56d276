"""Environments of other releases, and runs across them: sweep and bisect."""
