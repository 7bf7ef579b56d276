"""A config and a recipe -> an answer.

`job` lays out the ranks. The suite's `fixtures/preflight` works out what the model's sizes mean
there, and finds a small job with the same traits. `answer` trains that, and words the outcome.
"""
