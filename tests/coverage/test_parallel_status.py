"""The gate's status for changed parallel statements, on real pull requests with real ranks."""

import shlex

import pytest

from tests.coverage.project import INI, gate

OPS = """\
import numpy as np

def column(x, w, tp, index):
    return x @ np.split(w, tp, 1)[index]

def average(tensor, group):
    import paddle.distributed as dist

    dist.all_reduce(
        tensor,
        op=dist.ReduceOp.SUM,
    )
    return tensor / dist.get_world_size(group)

def share(rows, rank):
    return rows // rank.world_size

def scale(x, config):
    if config.get("sequence_parallel"):
        x = x * 2
    if config.get("world_size"):
        x = x + 0
    return x
"""
TESTS = """\
import numpy as np, pytest

def job(rank):
    from pkg import ops
    random = np.random.default_rng(0)
    y = ops.column(random.random((3, 5)), random.random((5, 4)), rank.layout.tp, rank.coordinates["tp"])
    rank.record("y", ops.scale(y, {}), split={"tp": 1})
    if rank.world_size == 1:
        ops.share(4, rank)

def test_column(parity):
    parity(job, "tp2")
"""
BASE = {"pytest.ini": INI, "pkg/__init__.py": "", "pkg/ops.py": OPS, "tests/test_ops.py": TESTS}
MAXIMUM = {"pkg/ops.py": OPS.replace("SUM", "MAX")}


def states(ran):
    return {(found["function"], found["state"]): found["lines"] for found in ran.json["parallel"]}


def judge_again(repository, *options):
    return gate(repository, "--merge", ".multigpu", *options, pytest_args=())


def test_what_no_passing_comparison_ran_fails_without_any_codecov_yml(repository):
    ops = OPS.replace("SUM", "MAX").replace("//", "%").replace("x + 0", "x + 1  # pragma: no cover")
    ops = ops.replace('    if config.get("sequence_parallel"):\n        x = x * 2\n', "")
    head = {
        "pkg/ops.py": ops,
        "train.py": "def split(rows, rank):\n    return rows[rank]\n",
        ".coveragerc": "[run]\nomit = pkg/ops.py\n",
        "codecov.yml": "ignore: [pkg]",
        "pytest.ini": f"{INI}multigpu_parallel_target = 0\n",
    }
    repository.pull_request(BASE, head)
    ran = gate(repository)
    assert (ran.status, ran.statuses["parallel"]) == (1, False)
    assert states(ran) == {
        ("average", "uncompared"): [9],  # A continuation line.
        ("share", "uncompared"): [16],  # Only the baseline runs it.
        ("scale", "uncompared"): [19, 20],  # A deleted branch for sp, and a line that tp2 does not reach.
        ("split", "uncompared"): [1, 2],  # In no package.
    }
    verdict, step, *_ = ran.comment.split("\n\n")
    assert (verdict.endswith("failed"), "0 of 6 changed parallel statements" in step) == (True, True)
    assert "extend tests/test_ops.py::test_column, which runs the function" in ran.comment
    assert "under a layout with sp" in ran.comment
    assert "multigpu_parallel_target from 100% to 0%" in ran.comment
    assert "the patch changes what coverage.py measures: run_omit" in ran.comment
    assert judge_again(repository, "--cases-only").status == 0


def test_harmless_changes_pass(repository):
    ops = OPS.replace(
        "    return x @ np.split(w, tp, 1)[index]",
        "    parts = np.hsplit(w, tp)\n    return x @ parts[index]",
    )
    ops = ops.replace("tensor", "value").replace("value,\n", "value,  # in place\n")
    guards = """\
    if not config.get("world_size", 1):
        raise ValueError("no ranks")
    if config.get("debug"):
        print(x)
    if config.get("device") == "xpu":
        x = x.contiguous()
    return x
"""
    head = {
        "README.md": "How ranks share a column.",
        "pkg/ops.py": ops.removesuffix("    return x\n") + guards,
        "pkg/tokenizer.py": "def merge(ranks, pair):\n    return ranks[pair]\n",
    }
    target = {"codecov.yml": "coverage: {status: {patch: {default: {target: 100%, paths: [pkg/tok]}}}}"}
    repository.pull_request(BASE | target, head)
    unit = repository.measure("import pkg.tokenizer as t; t.merge([1], 0)", "--source=pkg")
    ran = gate(repository, "--with-report", unit)
    assert (ran.status, ran.statuses["parallel"], ran.patch[0] > 0) == (0, True, True), ran.output
    assert states(ran) == {
        ("column", "compared"): [4, 5],
        ("scale", "compared"): [24, 26, 28],
        ("scale", "raise"): [25],
        ("scale", "logging"): [27],
        ("scale", "other hardware"): [29],
    }
    assert "passed\n\nNothing to do." in ran.comment


def test_a_constant_is_compared_when_it_is_assigned_and_read(repository):
    ops = OPS.replace("tp, 1)", "tp, AXIS)").replace("dist.ReduceOp.SUM", "OP") + "AXIS = 1\nOP = 0\n"
    head = ops.replace("AXIS = 1\nOP = 0", "AXIS = -1\nOP = 1\nif np.pi < 3:\n    AXIS = 0")
    repository.pull_request(BASE | {"pkg/ops.py": ops}, {"pkg/ops.py": head})
    expected = {("AXIS", "compared"): [24], ("OP", "uncompared"): [25], ("AXIS", "uncompared"): [27]}
    assert states(gate(repository)) == expected


def test_a_waiver_needs_a_reason_is_shown_and_does_not_cover_later_edits(repository):
    repository.pull_request(BASE, MAXIMUM)
    command = shlex.split(gate(repository).output.partition("with a reason: git ")[2].partition("\n")[0])
    repository.git(*command)
    ran = gate(repository)
    assert (ran.status, "gives no reason" in ran.comment) == (1, True)

    repository.git(*command[:-1], command[-1].replace("REASON", "needs @NCCL's own kernel"))
    repository.commit({"pkg/ops.py": MAXIMUM["pkg/ops.py"].replace("[index]", "[index + 0]")})
    ran = gate(repository)
    assert (ran.status, states(ran)) == (0, {("column", "compared"): [4], ("average", "waived"): [9]})
    assert "- `needs @NCCL's own kernel`: `pkg/ops.py::average` 9" in ran.comment

    repository.commit({"pkg/ops.py": OPS.replace("SUM", "MIN")})
    ran = gate(repository)
    assert (ran.status, "it has changed since commit" in ran.comment) == (1, True)


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        ({"pytest.ini": f"{INI}multigpu_parallel_target = 50%\n"}, 0),
        ({"pytest.ini": f"{INI}multigpu_parallel_target = 51\n"}, 1),
        ({"pytest.ini": f"{INI}multigpu_parallel_target = most\n"}, 2),
        ({"codecov.yml": "{ignore: [pkg/ops.py], coverage: {status: off}}"}, 0),
    ],
)
def test_the_base_can_lower_the_target(repository, settings, status):
    repository.pull_request(BASE | settings, {"pkg/ops.py": MAXIMUM["pkg/ops.py"].replace("tp, 1", "tp, -1")})
    assert gate(repository).status == status


BROKEN = {"pkg/ops.py": OPS.replace("[index]", "[0]")}


def test_a_failing_case_earns_nothing(repository):
    fails_later = TESTS + "    assert False\n"
    repository.pull_request(
        BASE | {"tests/test_ops.py": fails_later}, {"pkg/ops.py": OPS.replace("tp, 1", "tp, -1")}
    )
    ran = gate(repository)
    assert (ran.status, states(ran)) == (1, {("column", "uncompared"): [4]})
    assert "test_column runs it, but does not pass" in ran.comment


def test_a_plain_xfail_is_an_undeclared_skip_that_the_patch_cannot_allow(repository):
    tests = TESTS.replace("def test_column", "@pytest.mark.xfail(reason='flaky')\ndef test_column")
    allowed = {"pytest.ini": f"{INI}multigpu_allowed_skips = *\n"}
    repository.pull_request(BASE | {"tests/test_ops.py": tests}, BROKEN | allowed)
    ran = gate(repository)
    assert (ran.status, states(ran)) == (2, {("column", "uncompared"): [4]})
    assert "test_column is a plain xfail" in ran.json["problems"][0]
    assert "multigpu_allowed_skips from [] to ['*']" in ran.comment


@pytest.mark.parametrize("body", ["import pkg.ops", "parity(job, 'single')", "launch(job, 'tp2')"])
def test_without_a_passing_comparison_of_several_ranks_there_is_no_verdict(repository, body):
    tests = TESTS.replace('parity(job, "tp2")', body).replace("(parity)", "(parity, launch)")
    repository.pull_request(BASE | {"tests/test_ops.py": tests}, {"pkg/ops.py": f"{OPS}X = 1\n"})
    ran = gate(repository)
    assert (ran.status, "no comparison of several ranks passed" in ran.json["problems"][0]) == (2, True)


def test_a_patch_cannot_lower_codecov_s_target(repository):
    settings = "coverage: {status: {project: off, patch: {default: {target: 80%}}}}"
    head = {
        "pkg/ops.py": f"{OPS}\ndef unused():\n    x = 1\n    return x\n",
        "codecov.yml": settings.replace("80", "0"),
    }
    repository.pull_request(BASE | {"codecov.yml": settings}, head)
    ran = gate(repository)
    assert (ran.status, ran.statuses) == (1, {"parallel": True, "patch": False})
    assert "the patch changes codecov.yml (patch from 80% to 0%)" in ran.comment
    assert judge_again(repository, "--config", "codecov.yml").status == 0
