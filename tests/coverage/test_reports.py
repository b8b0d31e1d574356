"""Reports of both kinds, from here and from elsewhere, and those that must not pass."""

import shutil

import pytest

from harness.coverage.patch.cobertura import read_cobertura, write_cobertura
from tests.coverage.repository import cobertura, statements

SIGN = """\
def sign(x):
    '''Which side of zero.'''
    if x > 0:
        return 1

    if x == 0:  # pragma: no cover
        return 0
    return -1
"""


@pytest.fixture
def signed(repository):
    repository.pull_request({"pkg/__init__.py": "", "pkg/a.py": "a = 1\n"}, {"pkg/sign.py": SIGN})
    return repository


def call(signed, x, *options):
    return signed.measure(f"import pkg.sign; pkg.sign.sign({x})", "--source=pkg", *options, name=f"data{x}")


def as_xml(signed, data):
    signed.python("-m", "coverage", "xml", f"--data-file={data}", "-o", data.with_suffix(".xml"))
    return data.with_suffix(".xml")


def refusal(ran):
    assert ran.status == 2
    return ran.json["problems"][0]


@pytest.mark.parametrize("options", [(), ("--branch",)])
def test_data_and_xml_agree(signed, options):
    data = call(signed, 1, *options)
    from_data, from_xml = signed.judge(data), signed.judge(as_xml(signed, data))
    assert from_data.patch == (3, 1, 0, "75.00")
    assert from_data.json == from_xml.json


@pytest.mark.parametrize("form", [lambda signed, data: data, as_xml], ids=["data", "xml"])
def test_the_branches_of_two_jobs_add_up(signed, form):
    signed.commit({"pkg/sign.py": SIGN.replace("  # pragma: no cover", "")})
    one, other = (form(signed, call(signed, x, "--branch")) for x in (1, -1))
    assert signed.judge(one).json["files"]["pkg/sign.py"]["partials"] == [3]
    assert signed.judge(one, "--report", other).json["files"]["pkg/sign.py"] == {
        "hits": [1, 3, 4, 8],
        "misses": [7],
        "partials": [6],
    }


def test_line_data_adds_to_branch_data(signed):
    assert signed.judge(call(signed, 1, "--branch"), "--report", call(signed, -1)).patch == (
        4,
        0,
        0,
        "100.00",
    )


def test_many_files_are_counted_as_coverage_py_counts_them(repository):
    repository.pull_request({f"pkg/m{n}.py": SIGN + statements(n) for n in range(40)}, {})
    data = repository.measure("import pkg.m7, pkg.m30", "--source=pkg", "--branch")
    assert (
        repository.judge(data).json["project"] == repository.judge(as_xml(repository, data)).json["project"]
    )


def test_base_data_is_read_against_the_base_s_source(signed):
    signed.git("switch", "main")
    base = signed.measure("import pkg.a", "--source=pkg", name="base")
    signed.git("switch", "feature")
    signed.commit({"pkg/a.py": "\n\nb = 1\nc = 2\n"})
    ran = signed.judge(call(signed, 1), "--base-report", base)
    assert (ran.json["base"]["percent"], ran.json["base"]["lines"], ran.json["delta"]) == (
        "100.00",
        1,
        "-50.00%",
    )


def test_our_xml_reads_back_and_knows_what_it_measured(signed):
    ours = signed.beside / "ours.xml"
    theirs = dict(read_cobertura(as_xml(signed, call(signed, 1, "--branch"))).files)
    write_cobertura(ours, theirs, signed.root, signed.git("rev-parse", "HEAD"))
    assert dict(read_cobertura(ours).files) == theirs
    signed.commit({"pkg/sign.py": SIGN.replace("return 1", "return 2")})
    assert "measured another pkg/sign.py" in refusal(signed.judge(ours))
    signed.git("switch", "--create", "later")
    assert "1 commits behind" in signed.judge(call(signed, 1), "--base-report", ours, base="feature").output


@pytest.mark.parametrize(
    ("name", "sources"),
    [
        ("/home/runner/work/x/x/pkg/sign.py", ()),
        ("sign.py", ("/home/runner/work/x/x/pkg",)),
        ("sign.py", ()),
        ("./pkg/sign.py", (".",)),
        ("pkg\\sign.py", ("C:\\work",)),
        (".venv/lib/python3.11/site-packages/pkg/sign.py", ()),
    ],
)
def test_paths_from_elsewhere(signed, name, sources):
    assert signed.judge(signed.report({name: "h.hh...m"}, sources=sources)).patch == (3, 1, 0, "75.00")


def test_fixes_choose_between_namesakes(signed):
    signed.git("switch", "main")
    signed.commit({"other/sign.py": "a = 1\n"})
    signed.git("switch", "feature")
    signed.git("merge", "--no-edit", "main")
    assert "could be other/sign.py or pkg/sign.py" in refusal(signed.judge({"sign.py": "h.hh...m"}))
    signed.write({"codecov.yml": "fixes: ['::pkg/']"})
    assert signed.judge({"sign.py": "h.hh...m"}).patch == (3, 1, 0, "75.00")


def test_a_deleted_file_does_not_pass_for_its_namesake(repository):
    repository.pull_request({"pkg/a.py": "a = 1\n"}, {"utils.py": "u = 1\n"})
    ran = repository.judge({"/ci/pkg/a.py": "h", "/ci/pkg/utils.py": "h"}, "--source", ".")
    assert "utils.py has changed, but no report has it" in refusal(ran)


@pytest.mark.parametrize("path", ["pkg/new.py", "pkg/sub/new.py", "second/__init__.py"])
def test_a_changed_file_that_the_report_lacks(signed, path):
    signed.commit({path: "new = 1\n"})
    assert f"{path} has changed, but no report has it" in refusal(signed.judge({"pkg/sign.py": "h.hh...h"}))


def test_changed_files_that_no_report_needs(signed):
    others = ("setup.py", "tests/__init__.py", "pkg/tests/test_a.py", "docs/conf.py", "pkg/omitted.py")
    signed.commit(
        dict.fromkeys(others, "a = 1\n")
        | {".coveragerc": "[run]\nomit = pkg/omit*", "pkg/a.py": "# why\na = 1\n", "pkg/empty.py": ""}
    )
    ran = signed.judge({"pkg/sign.py": "h.hh...h"})
    assert (ran.status, "outside the measured source: docs/conf.py" in ran.output) == (0, True)


def test_paths_that_match_nothing(signed):
    assert "the first is lib/b.py" in refusal(signed.judge({"lib/b.py": "h"}))
    assert "covers no file" in refusal(signed.judge({}))


def test_data_from_before_an_edit(signed):
    data = call(signed, 1)
    signed.commit({"pkg/sign.py": f"# Licence\n{SIGN}".replace("    if x > 0", "\n    if x > 0")})
    assert "does not fit pkg/sign.py" in refusal(signed.judge(data))


def test_an_installed_copy_counts_only_while_it_is_the_same(signed):
    installed = signed.beside / "site-packages"
    shutil.copytree(signed.root / "pkg", installed / "pkg")
    script = f"sys.path.insert(0, {str(installed)!r}); import pkg.sign; pkg.sign.sign(1)"
    data = signed.measure(script, f"--source={installed}/pkg")
    assert signed.judge(data).patch == (3, 1, 0, "75.00")
    signed.commit({"pkg/sign.py": SIGN.replace("return 1", "return 2")})
    assert f"another pkg/sign.py than the checkout's ({installed}" in refusal(signed.judge(data))


GOOD = cobertura({"pkg/sign.py": "h.hh...h"})


@pytest.mark.parametrize(
    "text",
    [
        "",
        GOOD[:-40],
        "<html/>",
        GOOD.replace('hits="1"', 'hits="x"'),
        GOOD.replace("filename", "f"),
        "TN:\nSF:a.py",
    ],
    ids=["empty", "cut", "html", "hits", "filename", "lcov"],
)
def test_broken_xml(signed, text):
    (signed.beside / "bad.xml").write_text(text)
    assert "bad.xml is neither Cobertura XML nor" in refusal(signed.judge(signed.beside / "bad.xml"))


def test_one_damaged_data_file_among_good_ones(signed):
    good, bad = call(signed, 1), call(signed, -1)
    bad.write_bytes(bad.read_bytes()[:-5000])
    assert "data-1 is damaged" in refusal(signed.judge(good, "--report", bad))
    assert "no coverage report at" in refusal(signed.judge(good, "--report", "absent.xml"))


def test_rank_files_are_found_and_kept(signed):
    for x in (1, -1):
        call(signed, x).rename(signed.root / f".coverage.rank{x}")
    assert signed.verdict("coverage").patch == (4, 0, 0, "100.00")
    assert len(list(signed.root.glob(".coverage.*"))) == 2


def test_a_crash_is_neither_a_pass_nor_a_failed_check(signed, monkeypatch):
    result = signed.beside / "verdict.json"
    assert signed.judge({"pkg/sign.py": "h.hh...h"}).status == 0
    monkeypatch.setattr("harness.coverage.patch.assessment.judge", lambda *_, **__: 1 / 0)
    status, output = signed.command(
        "coverage", "--base=main", "--json", result, "--report", signed.beside / "coverage.xml"
    )
    assert (status, "ZeroDivisionError" in output, '"passed": false' in result.read_text()) == (2, True, True)
