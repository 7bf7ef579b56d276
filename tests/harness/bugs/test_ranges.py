import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet

from multirank.bugs import ranges
from multirank.bugs.ranges import Position

INSIDE, OUTSIDE = Position(True), Position(False)
seeded = settings(derandomize=True, max_examples=300, database=None, deadline=None)

releases = st.tuples(st.integers(0, 2), st.integers(8, 11), st.integers(0, 2))
prerelease_suffixes = st.sampled_from(
    [".dev20250801+cu128", ".dev0", "a0+git1a2b3c", "rc1", "+git1a2b3c", "a0+50eac811a6.nv25.9"]
)
build_suffixes = st.sampled_from(
    ["", "+cpu", "+cu128", "+rocm6.4", "+rocm7.0.0.git1a2b3c4d", "+cpu.cxx11.abi", ".post1"]
)
operators = st.sampled_from(["<", "<=", ">", ">=", "==", "!="])


def text(release):
    return ".".join(map(str, release))


def locate(when, version):
    return ranges.locate([ranges.parse(f"torch{when}")], lambda _: version)


@seeded
@given(operators, releases, releases, build_suffixes)
def test_a_release_is_placed_as_pep_440_places_it(operator, bound, release, build):
    when = f"{operator}{text(bound)}"
    assert locate(when, text(release) + build) == Position(text(release) in SpecifierSet(when))


@seeded
@given(operators, releases, releases, prerelease_suffixes)
def test_a_prerelease_counts_as_its_release_and_is_in_doubt_only_on_a_bound(
    operator, bound, release, suffix
):
    when = f"{operator}{text(bound)}"
    inside = locate(when, text(release)).inside
    assert locate(when, text(release) + suffix) == Position(inside, certain=bound != release)


@seeded
@given(releases, releases, st.one_of(prerelease_suffixes, build_suffixes))
def test_no_version_falls_between_two_ranges_that_meet(bound, release, suffix):
    below, above = (locate(f"{op}{text(bound)}", text(release) + suffix) for op in ("<", ">="))
    assert below.inside != above.inside
    assert below.certain == above.certain


@seeded
@given(st.integers(20250101, 20250120), st.integers(20250101, 20250120))
def test_a_dev_date_places_nightlies_exactly(bound, date):
    nightly = f"2.9.0.dev{date}+cu128"
    assert locate(f">=2.9.0.dev{bound}", nightly) == Position(date >= bound)
    assert locate(f"<2.9.0.dev{bound}", nightly) == Position(date < bound)


@seeded
@given(releases, releases)
def test_a_range_is_refused_just_when_it_is_empty(low, high):
    bounds = list(SpecifierSet(f">={text(low)},<{text(high)}"))
    assert ranges.is_empty(bounds) == (low >= high)


@pytest.mark.parametrize(
    ("when", "version", "expected"),
    [
        (">=2.4", "2.4.0+cu121", INSIDE),  # the gate that once skipped a test upstream
        (">=2.4,<2.10", "2.9.1", INSIDE),
        (">=2.4,<2.9", "2.9.1rc1", OUTSIDE),
        (">=2.4,<2.9", "2.9.0a0+git1a2b3c", Position(False, certain=False)),
        (">=2.4,<2.9", "2.9.0+rocm7.0.0.git1a2b3c4d", OUTSIDE),
        (">=2.4,<2.9", "2.9.0a0+50eac811a6.nv25.9", Position(False, certain=False)),
        ("==2.9.*", "2.9.1rc1", INSIDE),
        ("==2.9.*", "2.10.0.dev1", Position(False, certain=False)),
        ("~=2.9.0", "2.9.0.dev1", Position(True, certain=False)),
        ("<2.9.0.dev20250801", "2.9.0rc1", OUTSIDE),
        ("<2.9.0.dev20250801", "2.8.0.dev20250901", INSIDE),
        (">=2.4", None, OUTSIDE),
    ],
)
def test_examples(when, version, expected):
    assert locate(when, version) == expected


def test_one_requirement_that_surely_fails_settles_the_doubt_of_another():
    when = [ranges.parse("torch>=2.9"), ranges.parse("torchao<0.12")]
    assert ranges.locate(when, {"torch": "2.9.0rc1", "torchao": "0.13.0"}.get) == OUTSIDE
    assert not ranges.locate(when, {"torch": "2.9.0rc1", "torchao": "0.11.0"}.get).certain
