"""What codecov.yml asks for, and what it may not ask for."""

from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.coverage.patch.lines import Branches, FileCoverage, Totals, spans
from harness.coverage.patch.patterns import Fix, Paths
from harness.coverage.patch.settings import parse_settings
from harness.coverage.patch.yaml_file import load_yaml
from harness.errors import HarnessError
from tests.coverage.repository import statements


def status(kind, settings):
    other = {"patch": "project", "project": "patch"}[kind]
    return f"coverage: {{status: {{{other}: off, {kind}: {{default: {{{settings}}}}}}}}}"


@pytest.fixture
def judge(repository):
    """Judge a patch of which 3 lines in 4 are hit, in a project that goes from 90% to 12 in 14."""

    def run(settings, *, base=True, new="hhhm", where="codecov.yml"):
        repository.pull_request(
            {"pkg/old.py": statements(10), where: settings}, {"pkg/new.py": statements(4, "y")}
        )
        old = {"pkg/old.py": "hhhhhhhhhm"}
        options = ("--base-report", repository.report(old, "base.xml")) if base else ()
        return repository.judge(old | {"pkg/new.py": new}, *options)

    return run


@pytest.mark.parametrize(
    ("kind", "settings", "base", "expected"),
    [
        ("patch", "target: 75", False, 0),
        ("patch", "target: '75.01%'", False, 1),
        ("patch", "target: 80%, threshold: 5%", False, 0),
        ("patch", "target: 80%, threshold: 4.99", False, 1),
        ("patch", "target: 80%, informational: true", False, 0),
        ("patch", "target: 80%, enabled: false", False, 0),
        ("patch", "target: 80%, paths: [pkg/old]", False, 0),
        ("patch", "target: 80%, paths: ['!pkg/old']", False, 1),
        ("patch", "target: auto", True, 1),
        ("patch", "target: auto, threshold: 15", True, 0),
        ("patch", "target: auto", False, 0),
        ("patch", "if_not_found: failure", False, 1),
        ("project", "target: 85.71429", False, 0),
        ("project", "target: 85.7143", False, 1),
        ("project", "target: 0", False, 0),
        ("project", "", True, 1),
        ("project", "threshold: 4.28571", True, 0),
        ("project", "threshold: 4.2857", True, 1),
        ("project", "paths: [pkg/old]", True, 0),
        ("project", "target: 10, paths: [typo]", True, 1),
        ("project", "if_not_found: error", False, 1),
    ],
)
def test_targets(judge, kind, settings, base, expected):
    assert judge(status(kind, settings), base=base).status == expected


def test_a_status_that_had_nothing_to_compare_with_says_so(judge):
    assert "patch: not judged: 75.00% of diff hit" in judge("", base=False).output


@pytest.mark.parametrize("where", [".codecov.yml", ".github/codecov.yaml", "dev/codecov.yml"])
def test_the_file_is_found(judge, where):
    assert judge(status("patch", "target: 80"), base=False, where=where).status == 1


@pytest.mark.parametrize("settings", ["ignore: [pkg/new]", "coverage: {ignore: ['**/n*.py']}"])
def test_ignored_files_count_nowhere(judge, settings):
    ran = judge(settings)
    assert (ran.status, ran.patch, ran.json["project"]["percent"]) == (0, (0, 0, 0, None), "90.00")


@pytest.mark.parametrize(
    ("settings", "patch"),
    [("", (2, 1, 1, "50.00")), ("parsers: {cobertura: {partials_as_hits: yes}}", (3, 1, 0, "75.00"))],
)
def test_partials(judge, settings, patch):
    assert judge(settings, new="hhpm").patch == patch


def test_components_inherit_and_override(judge):
    ran = judge("""
        coverage: {status: off}
        component_management:
          default_rules:
            statuses: [{type: project, target: 80}]
          individual_components:
            - {component_id: old, paths: [pkg/old]}
            - {component_id: new, paths: [pkg/new]}
            - {component_id: x, name: All, statuses: [{type: patch, target: 70, name_prefix: my-}]}
        """)
    assert ran.statuses == {"project/old": True, "project/new": False, "patch/my-All": True}


@pytest.mark.parametrize(
    ("behaviour", "head", "expected"),
    [("", "hhmm", 0), ("removed_code_behavior: off", "hhmm", 1), ("", "hmmm", 1)],
)
def test_deleting_covered_code(repository, behaviour, head, expected):
    base = {"pkg/a.py": statements(6), "pkg/gone.py": statements(3, "g")}
    repository.pull_request(
        {**base, "codecov.yml": status("project", behaviour)},
        {"pkg/a.py": statements(4), "pkg/gone.py": None},
    )
    before = repository.report({"pkg/a.py": "hhmmhh", "pkg/gone.py": "hhh"}, "base.xml")
    assert repository.judge({"pkg/a.py": head}, "--base-report", before).status == expected


@pytest.mark.parametrize(
    ("rounding", "shown"),
    [("down", ["0.2", "-0.3", "0.3"]), ("up", ["0.3", "-0.2", "0.4"]), ("nearest", ["0.2", "-0.2", "0.4"])],
)
def test_rounding(rounding, shown):
    settings = parse_settings({"coverage": {"round": rounding, "precision": 1}})
    assert [settings.show(Decimal(text)) for text in ("0.25", "-0.25", "0.35")] == shown


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("coverage: {status: {patch: {default: {target: 1}, target: 2}}}", "patch.target` stands where"),
        ("coverage: {patch: {default: {target: 80}}}", "coverage.patch` is no Codecov setting in this place"),
        ("ignore: [a]\ncomment: off\nignore: [b]", "`ignore` is on line 1 and again on line 3"),
        (status("patch", "target: 80, target: 0"), "`target` is on line 1 and again"),
        ("ignore: !include other.yml", "YAML tag !include"),
        (status("patch", "treshold: 1"), "default.treshold` is no Codecov setting: did you mean `threshold`"),
        ("coverge: {}", "did you mean `coverage`"),
        (status("patch", "target: lots"), "default.target` is lots"),
        (status("patch", "target: 180"), "from 0 to 100"),
        (status("patch", "target: .nan"), "from 0 to 100"),
        (status("patch", "informational: maybe"), "informational` is maybe"),
        (status("patch", "flags: [unit]"), "default.flags` would change the verdict"),
        ("ignore: ['[z-a]/*']", r"ignore\[0\]` is no valid pattern"),
        ("fixes: [a]", "before/::after/"),
        ("coverage: {status: {patch: 80}}", "status.patch` must hold"),
        ("[a]", "the file must hold"),
    ],
)
def test_refused_by_name(settings, message):
    with pytest.raises(HarnessError, match=message):
        parse_settings(load_yaml(settings.encode()))


TARGET = status("patch", "target: 80")


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        (status("patch", "target: 80, branches: [main]"), "default.branches` is left out"),
        (status("patch", "target: 80, against: parent"), "default.against` is no Codecov setting"),
        (status("patch", "target: 80, removed_code_behavior: removals_only"), "is read as `off`"),
        (status("patch", "target: 80, flags: [a]") + "\nflags: {a: {paths: [pkg/]}}", "by paths alone"),
        (TARGET.replace("project: off", "changes: true"), "status.changes` is left to Codecov"),
        (TARGET.replace("{target: 80}", ", target: 80"), "read as if it were indented under `default:`"),
        (f"{TARGET}\nflags: {{unit: {{carryforward: true}}}}", "flags.unit` chooses among uploads"),
        (f"{TARGET}\nflag_management: {{default_rules: {{statuses: [{{type: patch}}]}}}}", "judge uploads"),
        (f"{TARGET}\ncodecov:\n  ci:\n    - !appveyor\nignore:\n  -\n", ""),
    ],
)
def test_what_cannot_change_the_verdict_is_noted(judge, settings, note):
    ran = judge(settings, base=False)
    assert (ran.status, ran.statuses["patch"], note in " ".join(ran.json["notes"])) == (1, False, True)


@pytest.mark.parametrize(
    ("base", "head", "expected", "note"),
    [
        (TARGET, f"{TARGET}\nignore: [pkg/new]", 1, "changes codecov.yml (`ignore`)"),
        (TARGET, None, 1, "patch from 80% to auto"),
        (TARGET, status("patch", "target: 80, informational: yes"), 1, "to 80%, informational"),
        (TARGET, "coverage: [", 2, "not valid YAML"),
        ("coverage: [", TARGET, 1, "the base's codecov.yml cannot be read"),
        (None, TARGET, 1, "the base has no codecov.yml"),
    ],
)
def test_the_settings_are_the_base_s(repository, base, head, expected, note):
    files = {"pkg/old.py": statements(1)} | ({"codecov.yml": base} if base else {})
    repository.pull_request(files, {"pkg/new.py": statements(4, "y"), "codecov.yml": head})
    ran = repository.judge({"pkg/old.py": "h", "pkg/new.py": "hhhm"})
    assert (ran.status, note in ran.comment) == (expected, True)


def test_broken_yaml_is_exit_2(judge):
    ran = judge("coverage: [")
    assert (ran.status, "codecov.yml: it is not valid YAML" in ran.output) == (2, True)


KEYS = (
    "coverage status patch project default target paths ignore fixes flags component_management statuses type"
)
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=2)
    ),
)


@given(DOCUMENTS, st.sampled_from(["", "coverage", "coverage status patch default", "component_management"]))
def test_any_document_is_read_or_refused(document, place):
    for key in reversed(place.split()):
        document = {key: document}
    try:
        settings = parse_settings(document)
    except HarnessError:
        return
    assert all(rule.target is None or 0 <= rule.target <= 100 for rule in settings.rules)


@pytest.mark.parametrize(
    ("patterns", "matched", "unmatched"),
    [
        ("tests", "tests_old/a.py", "pkg/tests/a.py"),
        ("./pkg/", "pkg/a/b.py", "pkgs/a.py"),
        ("*.py", "a.py", "pkg/a.py"),
        ("**/*.py", "pkg/a/b.py", "a.py"),
        ("pkg/*", "pkg/a.py", "pkg/a/b.py"),
        ("pkg/**", "pkg/a/b.py", "a/pkg/b.py"),
        ("pkg/.*_pb2", "pkg/a/b_pb2.py", "pkg/b.py"),
        ("a+b/*[xy].py", "a+b/x.py", "aab/x.py"),
        ("pkg/v[12]", "pkg/v1/a.py", "pkg/v3/a.py"),
        ("pkg/(a|b)/", "pkg/b/c.py", "pkg/c/b.py"),
        ("pkg/[a-c]*/x", "pkg/abc/x.py", "pkg/ad/x.py"),
        ("^pkg/a.py$", "pkg/a.py", "pkg/a.pyi"),
        ("pkg/(old", "pkg/(old/a.py", "pkg/old/a.py"),
        ("!pkg/a pkg", "pkg/b.py", "pkg/a.py"),
        ("!pkg", "b.py", "pkg/a.py"),
    ],
)
def test_path_patterns(patterns, matched, unmatched):
    paths = Paths.of(patterns.split())
    assert (matched in paths, unmatched in paths) == (True, False)


@pytest.mark.parametrize(
    ("fix", "fixed"),
    [("old/::new/", "new/a.py"), ("::src", "src/old/a.py"), ("o*/::", "a.py"), ("x/::y/", None)],
)
def test_fixes(fix, fixed):
    assert Fix.of(fix)("old/a.py") == fixed


@given(st.sets(st.integers(1, 40)))
def test_spans_are_the_longest_runs(lines):
    runs = spans(lines)
    assert [line for first, last in runs for line in range(first, last + 1)] == sorted(lines)
    assert not any(last + 1 in lines for _, last in runs)


@given(st.lists(st.sets(st.sampled_from("abc")), min_size=2, max_size=4))
def test_branches_taken_in_different_reports_add_up(missing):
    files = [
        FileCoverage(frozenset({1}), frozenset({1}), {1: Branches(3, 3 - len(names), frozenset(names))})
        for names in missing
    ]
    merged = files[0]
    for file in files[1:]:
        merged |= file
    left = len(set.intersection(*missing))
    assert Totals.of([merged]) == Totals(1, left == 0, left == 3, left in (1, 2), 1)
