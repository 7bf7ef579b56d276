import pytest

from multirank import LaunchError
from multirank.base.failure import Failure
from multirank.bugs import marker
from multirank.bugs.verdicts import judge

SIGNATURE = Failure(["RuntimeError: boom 42"], ["/torch/shapes.py", "create"])
OTHER = Failure(["ValueError: something else"])


def bug(number=1, **overrides):
    arguments = {"when": "torch>=2.4,<2.9", "match": r"boom \d+", **overrides}
    return marker.parse([f"a/b#{number}"], arguments)


def verdicts(bugs, failure, version="2.5.1", device="cpu"):
    judgement = judge(bugs, failure, {"torch": version}.get, device)
    return judgement.verdict, *(verdict for _, verdict in judgement.bugs)


def caught(function):
    with pytest.raises(BaseException) as raised:
        function()
    return Failure.from_exception(raised.value)


@pytest.mark.parametrize(
    ("version", "failure", "expected"),
    [
        ("2.5.1", SIGNATURE, "known"),
        ("2.5.1", None, "fixed"),
        ("2.5.1", OTHER, "changed"),
        ("2.9.0", SIGNATURE, "regressed"),
        ("2.9.0", OTHER, "new"),
        ("2.9.0", None, "passed"),
        (None, SIGNATURE, "regressed"),
        ("2.9.0.dev20250801", SIGNATURE, "known"),
        ("2.9.0.dev20250801", None, "passed"),
        ("2.9.0.dev20250801", OTHER, "new"),
        ("2.4.0rc1", SIGNATURE, "known"),
        ("2.4.0rc1", None, "passed"),
        ("2.4.0rc1", OTHER, "changed"),
        ("2.6.0.dev20241101", None, "fixed"),
    ],
)
def test_the_table(version, failure, expected):
    assert verdicts([bug()], failure, version) == (expected, expected)


def test_without_a_marker():
    assert (verdicts([], None), verdicts([], OTHER)) == (("passed",), ("new",))


def test_a_match_in_range_masks_the_other_bugs_in_range():
    bugs = [bug(1, match="else"), bug(2), bug(3, when="torch>=3")]
    assert verdicts(bugs, SIGNATURE) == ("known", "masked", "known", "passed")


def test_a_match_out_of_range_alone_is_a_regression():
    bugs = [bug(1, match="else"), bug(2, when="torch<2")]
    assert verdicts(bugs, SIGNATURE) == ("regressed", "masked", "regressed")


def test_a_range_proven_on_cpu_is_only_unconfirmed_by_a_pass_on_cuda():
    bugs = [bug(seen_on="cpu")]
    found = [verdicts(bugs, failure, device="cuda")[0] for failure in (None, SIGNATURE, OTHER)]
    assert found == ["unconfirmed", "known", "changed"]
    assert verdicts([*bugs, bug(2)], None, device="cuda") == ("fixed", "unconfirmed", "fixed")


def test_a_bug_of_one_device_is_out_of_range_on_the_other():
    bugs = [bug(device="cuda")]
    assert [verdicts(bugs, failure)[0] for failure in (None, SIGNATURE)] == ["passed", "regressed"]
    assert verdicts(bugs, SIGNATURE, device="cuda")[0] == "known"


@pytest.mark.parametrize(
    ("where", "fits"), [("shapes", True), ("^create$", True), ("guards", False)]
)
def test_where_is_tried_on_files_and_functions(where, fits):
    assert bug(where=where).fits(SIGNATURE) == fits


def test_where_is_tried_on_the_code_that_was_being_compiled():
    torch = pytest.importorskip("torch")

    def never_runs(x):
        return x @ x

    failure = caught(lambda: torch.compile(never_runs, backend="eager")(torch.ones(2, 3)))
    assert bug(match="matmul", where="^never_runs$").fits(failure)


def test_match_is_tried_on_the_type_and_on_causes():
    def fail():
        raise KeyError("outer") from OSError("boom 7")

    assert bug(match="^OSError: boom 7$").fits(caught(fail))


def test_match_is_never_tried_on_source_lines():
    def fail():
        raise RuntimeError(
            'from user code:\n  File "a.py", line 3, in f\n    boom 1\nhint 2'
        )  # boom 2

    assert not bug().fits(caught(fail))
    assert bug(match="hint 2").fits(caught(fail))


@pytest.mark.parametrize("error", [ImportError("boom 1"), LaunchError("boom 1")])
def test_a_failed_import_or_launch_never_fits(error):
    def fail():
        raise RuntimeError("boom 1") from error

    assert not bug().fits(caught(fail))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"when": "torch>>2"}, "is not a range"),
        ({"when": ">=2.4"}, "is not a range"),
        ({"when": "torch"}, "has no bound"),
        ({"when": "torch>=2.6,<2.4"}, "no version satisfies"),
        ({"when": ["torch>=2.6", "torch<2.4"]}, "no version of torch"),
        ({"when": "torch>=2; os_name=='posix'"}, "only a package and its bounds"),
        ({"when": []}, "missing or empty"),
        ({"when": 2.4}, "when: Expected `str`, got `float`"),
        ({"match": "("}, "not a regular expression"),
        ({"match": None}, "must be a regular expression"),
        *(({"match": p}, "matches anything") for p in ("", ".", ".*", "x|", r"\w+", "Error")),
        ({"where": r"\.py"}, "matches anything"),
        ({"device": "gpu"}, "device: Invalid enum value 'gpu'"),
        ({"seen_on": ["cpu", "tpu"]}, "seen_on: Invalid enum value 'tpu'"),
        ({"needs": "fsdp3"}, "needs: 'fsdp3' is no ingredient"),
        ({"upstream": ("open", "yesterday")}, "upstream: Invalid RFC3339 encoded date"),
        ({"in_logs": {"mtch": "x"}}, "in_logs: Invalid enum value 'mtch'"),
        ({"in_logs": [{"match": "."}]}, "in_logs: match='.' matches anything"),
        ({"reason": "x"}, "unexpected keyword argument 'reason'"),
    ],
)
def test_a_malformed_marker_is_refused_with_its_cause(overrides, cause):
    with pytest.raises(ValueError, match=cause):
        bug(**overrides)


@pytest.mark.parametrize("bug_id", ["652", "ao#652", "pytorch/ao", "pytorch/ao#0", "a/b#1\n", 652])
def test_an_id_names_a_report(bug_id):
    with pytest.raises(ValueError, match="owner/repo#N"):
        marker.parse([bug_id], {"when": "torch>=2", "match": "boom"})
