"""Is this run training the right model? docs/oracle.md has the method.

Ranks measure: `reference` computes what one process would, `layouts` reads what the run did, and
`compare` turns the two into gaps. The suite and `check` share that.
The caller judges, without torch: `gaps`, `tolerances`, `verdict` and `mismatch`.
"""
