"""The builds of a package that an index has between two versions."""

from __future__ import annotations

from collections.abc import Sequence

from packaging.version import Version

from multirank.base.errors import BadInput
from multirank.releases import uv

REPOSITORIES = {
    "torch": "pytorch/pytorch",
    "torchao": "pytorch/ao",
    "transformers": "huggingface/transformers",
    "accelerate": "huggingface/accelerate",
    "peft": "huggingface/peft",
}


def between(package: str, low: Version, high: Version, index: Sequence[str]) -> list[Version]:
    """Oldest first, without the two ends. Nightlies count only if an end is one.

    uv cannot list versions, so it is asked for the newest, again and again. That way the list
    comes from the index that the install will use, with the user's own settings.
    """
    nightly = low.is_prerelease or high.is_prerelease
    options = ["--no-deps", "--no-header", "--no-annotate", *index]
    options.append(f"--prerelease={'allow' if nightly else 'disallow'}")
    found = [Version(low.public), Version(high.public)]
    # To uv, an index that is not there is one with no builds.
    if not any(_newest(f"{package}=={end}", options) for end in found):
        raise BadInput(
            f"the package index has neither {package} {low} nor {high}, so it cannot say what "
            "lies between. Check --index, and uv's own settings"
        )
    span = f"{package}>={found[0]},<={found[1]}"
    while build := _newest(span + "".join(f",!={version}" for version in found), options):
        found.append(build)
    return sorted(found[2:])


def _newest(requirement: str, options: Sequence[str]) -> Version | None:
    try:
        pinned = uv.run("pip", "compile", *options, "-", text=requirement)
    except uv.UvFailed as error:
        if error.found_nothing:
            return None
        raise BadInput(f"the package index could not be read: {error}") from None
    return Version(Version(pinned.partition("==")[2].split()[0]).public)


def commits_link(package: str, ends: Sequence[tuple[Version, str | None]]) -> str:
    """`ends` has the earlier and the later build, each with its commit if that is known."""
    repository = f"https://github.com/{REPOSITORIES[package]}"
    if not any(version.is_devrelease and not commit for version, commit in ends):
        first, second = (commit or f"v{version.public}" for version, commit in ends)
        return f"{repository}/compare/{first}...{second}"
    days = [str(version.dev) for version, _ in ends]
    limits = [
        f"{name}={day[:4]}-{day[4:6]}-{day[6:]}"
        for name, day in zip(("since", "until"), days, strict=True)
        if len(day) == 8
    ]
    return f"{repository}/commits/main?{'&'.join(limits)}".removesuffix("?")
