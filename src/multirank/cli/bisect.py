"""Find the release or nightly that broke a test, or fixed it.

Both ends are checked first. A build that won't install, or fails some other way, is stepped over
and reported. Other packages stay as they are installed here, unless --with says otherwise.
Exit status: 0 if found, 1 if the ends don't differ or can't be run, 2 for bad input.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from packaging.requirements import Requirement
from packaging.version import Version

from multirank.base import installed
from multirank.base.errors import BadInput
from multirank.bugs import ranges
from multirank.cli import arguments as shared
from multirank.releases import bisection, candidates, sets, trial
from multirank.releases.bisection import Behaviour
from multirank.releases.environments import Store
from multirank.releases.trial import NoResults, progress
from multirank.releases.uv import UvFailed
from multirank.results.text import signature


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("test", metavar="TEST", help="a test's id, or a -k expression")
    parser.add_argument("--package", required=True, choices=candidates.REPOSITORIES)
    parser.add_argument("--good", required=True, type=Version, metavar="V", help="it passes here")
    parser.add_argument("--bad", required=True, type=Version, metavar="V", help="it fails here")
    parser.add_argument(
        "--with",
        dest="others",
        action="append",
        default=[],
        metavar="REQUIREMENT",
        help="also install this, such as torchao==0.11.0; repeatable",
    )
    parser.add_argument("--index", metavar="URL", help="another index to look in, for nightlies")
    parser.add_argument(
        "--pytest-arg",
        action="append",
        default=[],
        metavar="ARG",
        help="pass this to pytest, as in --pytest-arg=--multirank-seed=3; repeatable",
    )
    shared.add_environment_options(parser)


def main(arguments: argparse.Namespace) -> int:
    package = arguments.package
    low, high = sorted((arguments.good, arguments.bad))
    if low == high:
        raise BadInput("--good and --bad are the same version")
    index = ["--index", arguments.index, "--index-strategy=unsafe-best-match"] * bool(
        arguments.index
    )
    others, tried = _others(arguments), dict[Version, Behaviour]()

    def attempt(version: Version) -> Behaviour:
        if version not in tried:
            tried[version] = _attempt(arguments, others, index, version)
        return tried[version]

    good, bad = attempt(arguments.good), attempt(arguments.bad)
    if good.unusable or bad.unusable or not bad.failure or good.is_like(bad):
        print(f"nothing to bisect: {package} {arguments.good} {signature(str(good))}")
        print(f"and {package} {arguments.bad} {signature(str(bad))}")
        return 1
    builds = [low, *candidates.between(package, low, high, index), high]
    progress(f"{len(builds) - 2} builds lie between")
    span = bisection.search(len(builds), attempt(low), attempt(high), lambda n: attempt(builds[n]))
    before, *unknown, after = (builds[n] for n in span)
    what = "first bad" if high == arguments.bad else "first good"
    print(f"{what}: {package} {after}{', or one that was stepped over' if unknown else ''}")
    for version in (before, after):
        print(f"  {version} {signature(str(attempt(version)))}")
    for version, outcome in sorted(tried.items()):
        if not (outcome.is_like(good) or outcome.is_like(bad)):
            print(f"  stepped over {version}: {signature(str(outcome))}")
    ends = [(v, attempt(v).commit if package == "torch" else None) for v in (before, after)]
    print(f"commits: {candidates.commits_link(package, ends)}")
    return 0


def _others(arguments: argparse.Namespace) -> list[str]:
    try:
        given = [text for other in arguments.others for text in sets.requirements(other)]
    except ValueError as error:
        raise BadInput(f"--with: {error}") from None
    named = {Requirement(text).name for text in given}
    if arguments.package in named:
        raise BadInput(f"--with names {arguments.package}, which is the package to vary")
    kept = {
        name: version
        for name in (*installed.PACKAGES, *installed.ALSO_RECORDED, "numpy", "setuptools")
        if name not in (*named, arguments.package) and (version := installed.version(name))
    }
    return [*given, *(f"{n}=={ranges.version_of(n, text).public}" for n, text in kept.items())]


def _attempt(
    arguments: argparse.Namespace, others: Sequence[str], index: Sequence[str], version: Version
) -> Behaviour:
    test = arguments.test
    selection = [test] if ".py" in test or "/" in test else ["-k", test]
    selection += arguments.pytest_arg
    progress(f"trying {arguments.package} {version}")
    wanted = [f"{arguments.package}=={version}", *others]
    try:
        with Store(arguments.disk).environment(wanted, index=index) as environment:
            outcome = bisection.behaviour_of(trial.run(environment, selection, here=arguments.here))
    except UvFailed as error:
        outcome = Behaviour(unusable=f"would not install: {error}")
    except NoResults as error:
        outcome = Behaviour(unusable=f"ran no test: {error}")
    progress(f"  it {signature(str(outcome))}")
    return outcome
