"""Failures that only look like a known bug, and known bugs that pytest reports in parts."""

import sys

import pytest

from multirank.results import file

HEAD = """
import unittest, pytest

pytestmark = pytest.mark.known_bug("a/b#1", when="pytest>=8", match=r"boom \\d+")

def bug(): raise RuntimeError("boom 42")
"""

# Each test's name begins with the verdict that it must get.
LOOKALIKES = """
@pytest.fixture
def broken(): bug()

def test_error_fetched_fixture(request): request.getfixturevalue("broken")

class TestSetUp(unittest.TestCase):
    def setUp(self): bug()
    def test_error_set_up(self): pass

class TestTearDown(unittest.TestCase):
    def tearDown(self): bug()
    def test_error_tear_down(self): pass

class TestBodies(unittest.TestCase):
    def test_error_cleanup(self): self.addCleanup(bug)
    def test_known_body(self): bug()
    def test_changed_assert_in(self): self.assertIn("boom 42", "a log")
    def test_changed_assert_equal(self): self.assertEqual("a\\nboom 42\\nb", "a\\nboom 42\\nc")
    def test_changed_assert_raises(self):
        with self.assertRaisesRegex(RuntimeError, "other words"): bug()

def test_changed_handled():
    try: bug()
    except RuntimeError: {}["unrelated"]

def test_changed_handled_and_quoted():
    try: bug()
    except RuntimeError as error: pytest.fail(f"no fallback after {error}")

def test_known_wrapped():
    try: bug()
    except RuntimeError as error: raise ValueError("step 3 failed") from error

def test_known_wrapped_by_a_library():
    import wrapper
    wrapper.call(bug)

def test_changed_quoted(): assert "boom 42" in "a log"
def test_changed_quoted_absence(): assert "boom" not in "a log with\\nboom 42"
def test_changed_quoted_in_a_diff(): assert "a\\nboom 42\\nb" == "a\\nboom 42\\nc"
def test_changed_expected():
    with pytest.raises(KeyError, match="boom 42"): {}["unrelated"]
def test_changed_expected_warning():
    import warnings
    with pytest.warns(match="boom 42"): warnings.warn("unrelated")
def test_known_in_its_own_words(): assert "a" == "b", "the rank's boom 42 isn't 'mended'"
"""

GROUPS = """
def test_changed_one_member(): raise ExceptionGroup("", [RuntimeError("boom 1"), KeyError(2)])
def test_changed_nested():
    inner = ExceptionGroup("", [RuntimeError("boom 1"), KeyError(2)])
    raise ValueError("wrapped") from ExceptionGroup("", [RuntimeError("boom 1"), inner])
def test_known_every_member(): raise ExceptionGroup("", [OSError("boom 1"), OSError("boom 2")])

@pytest.mark.known_bug("a/b#2", when="pytest>=8", match="bang")
def test_known_two_bugs(): raise ExceptionGroup("", [OSError("boom 1"), OSError("bang")])
"""

SUBTESTS = """
def each(subtests, *steps):
    for step in steps:
        with subtests.test(): step()

def test_known_among_passes(subtests): each(subtests, int, bug, int)
def test_known_after_passes(subtests): each(subtests, int); bug()
def test_changed_beside_it(subtests): each(subtests, lambda: 1 / 0, bug)
def test_changed_before_it(subtests): each(subtests, lambda: 1 / 0); bug()
def test_changed_after_it(subtests): each(subtests, bug); 1 / 0
def test_changed_then_skipped(subtests): each(subtests, lambda: 1 / 0); pytest.skip("enough")
def test_fixed_all_pass(subtests): each(subtests, int, int)

class TestCase(unittest.TestCase):
    def test_known_in_unittest(self):
        for step in (int, bug, int):
            with self.subTest(): step()
"""


def run(project, source, *options):
    project.makepyfile(test_it=HEAD + source)
    result = project.runpytest_subprocess("--multirank-results=out.jsonl", *options)
    records = file.read(project.path / "out.jsonl").records
    return result, {name.rpartition("::")[2]: record for name, record in records.items()}


def assert_named_verdicts(records, source):
    assert len(records) == source.count("def test_")
    assert {n: r.verdict for n, r in records.items()} == {n: n.split("_")[1] for n in records}


def test_a_failure_that_only_holds_the_signature_is_not_known(project):
    library = "def call(f):\n try: f()\n except RuntimeError: raise ValueError('it failed')"
    project.makepyfile(**{"site-packages/wrapper": library})
    result, records = run(project, LOOKALIKES, "-o", "pythonpath=site-packages")
    assert_named_verdicts(records, LOOKALIKES)
    known = LOOKALIKES.count("def test_known")
    result.assert_outcomes(xfailed=known, failed=len(records) - known, warnings=1)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="this Python has no exception groups")
def test_every_member_of_a_group_needs_a_known_bug(project):
    _, records = run(project, GROUPS)
    assert_named_verdicts(records, GROUPS)
    assert [bug.verdict for bug in records["test_known_two_bugs"].bugs] == ["known", "known"]


@pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="this pytest has no subtests")
def test_a_test_is_judged_with_its_subtests(project):
    _, records = run(project, SUBTESTS)
    assert_named_verdicts(records, SUBTESTS)
    assert "ZeroDivisionError" in records["test_changed_before_it"].signature
    assert run(project, SUBTESTS, "-k", "test_known")[0].ret == pytest.ExitCode.OK


RERUNS = """
import itertools
tries = itertools.count()

@pytest.mark.known_bug("a/b#2", when="pytest<2", match="bang")
def test_flaky(): assert next(tries)
def test_plain_and_flaky(): assert next(tries) > 2
def test_plain_and_broken(): assert 0
"""


def test_the_record_is_of_the_attempt_that_pytest_counts(project):
    pytest.importorskip("pytest_rerunfailures")
    source = f"del pytestmark\n{RERUNS}"
    result, records = run(project, source, "--reruns=1", "--junitxml=junit.xml")
    result.assert_outcomes(passed=2, failed=1)
    found = [(record.verdict, record.reruns) for record in records.values()]
    assert found == [("passed", 1), ("passed", 1), ("new", 1)]
    assert "2 passed only when run again" in result.stdout.str()
    assert '"multirank_verdict" value="new"' not in (project.path / "junit.xml").read_text()
