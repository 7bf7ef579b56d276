"""A config and a recipe -> an answer.

`job` lays out the ranks. The suite's `fixtures/preflight` makes a `plan`: what the model's sizes
mean there, a small job with the same traits, and a step on fake tensors. `trial` runs those two,
`fit` judges the memory, and `answer` words the outcome.
"""
