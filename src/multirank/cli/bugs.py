"""List the known bugs of a recipe, of some versions, or of a move to others.

    multirank bugs --recipe "fsdp2 float8 adamw8bit compile"
    multirank bugs --recipe tp --model Qwen/Qwen3-8B
    multirank bugs --on "torch==2.7.1 torchao==0.11.0" --to "torch==2.16.0 torchao==0.18.0"

It starts no rank. Only -k and --update, which collect the tests, need torch.
Exit status: 0, whether or not there are any; 2 for bad input.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import shlex
import sys

from multirank.base.errors import BadInput
from multirank.bugs import entries
from multirank.catalogue import listing, updating, versions
from multirank.catalogue.answer import Answer, Query
from multirank.catalogue.stored import StoredRuns
from multirank.recipe import GRIDS_OWN, WORDS, Recipe
from multirank.results import families


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    words = " ".join(word for word in WORDS if word not in GRIDS_OWN)
    option("--recipe", metavar="WORDS", help=f"a job's ingredients, of: {words}")
    option("--model", metavar="NAME", help="as on the Hub, or its model_type, or its config.json")
    option("-k", default="", metavar="WORDS", help="the bugs of the tests that pytest's -k selects")
    releases = parser.add_mutually_exclusive_group().add_argument
    releases("--on", metavar="VERSIONS", help="in place of the installed ones: 'torch==2.7.1'")
    releases("--all", action="store_true", help="the bugs of every release")
    option("--to", metavar="VERSIONS", help="what moving to these fixes, brings and leaves")
    output = parser.add_mutually_exclusive_group().add_argument
    output("--long", action="store_true", help="in full, also the bugs that need something more")
    output("--json", action="store_true", help="print the answer as data")
    output("--markdown", action="store_true", help="as the docs' catalogue")
    output("--update", action="store_true", help="in a clone: store what the markers now say")


def main(arguments: argparse.Namespace) -> int:
    if arguments.update:
        print("\n".join(f"Wrote {path}" for path in updating.update()) or "Nothing has changed.")
        return 0
    runs = StoredRuns()
    question = dataclasses.replace(_question(arguments), models=_models(arguments.model, runs))
    known = updating.collect([f"-k={arguments.k}"]) if arguments.k else entries.load().values()
    answer = Answer(list(known), question, runs)
    if arguments.markdown:
        print(listing.as_markdown([found.entry for found in answer.bugs]))
    elif arguments.json:
        print(json.dumps(answer.as_data(), indent=2))
    else:
        print(answer.as_text(arguments.long))
    if arguments.k and not answer.bugs:
        print(_try_a_recipe(arguments.k), file=sys.stderr if arguments.json else sys.stdout)
    return 0


def _question(arguments: argparse.Namespace) -> Query:
    try:
        recipe = None if arguments.recipe is None else Recipe.parse(arguments.recipe)
    except ValueError as error:
        raise BadInput(f"--recipe: {error}") from None
    if arguments.on is not None:
        on = versions.parse(arguments.on, "--on")
    else:
        on = {} if arguments.all else versions.here()
    if arguments.to is None:
        return Query(recipe, on)
    if arguments.all or arguments.markdown:
        raise BadInput("--to goes with neither --all nor --markdown")
    to = versions.parse(arguments.to, "--to")
    if not on:
        raise BadInput("torch is not installed, so --to needs --on to say where the move starts")
    return Query(recipe, on, on | to)


def _models(name: str | None, runs: StoredRuns) -> list[str]:
    try:
        return [] if name is None else families.find(name, runs.architectures())
    except ValueError as error:
        raise BadInput(f"--model: {error}") from None


def _try_a_recipe(expression: str) -> str:
    words = [word for word in expression.split() if word != "and"]
    recipe = " ".join(words) if set(words) <= set(WORDS) else "fsdp2 float8 compile"
    return (
        "-k looks only at the tests that it selects. For every bug that a job can meet, try:\n"
        f"  multirank bugs --recipe {shlex.quote(recipe)}"
    )
