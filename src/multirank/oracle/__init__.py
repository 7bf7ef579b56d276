"""Is this run training the right model? docs/oracle.md has the method.

Ranks measure: `reference` computes what one process would, `layouts` reads what the run did, and
`compare` turns the two into gaps. `watch` does all that to a run that we did not write.
The caller judges, without torch: `gaps`, `tolerances`, `verdict`, `mismatch` and `checked`.
"""
