"""Every change that the harness makes to another package, and how one fails when its target has moved."""

import ast
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

import harness
from harness import HarnessError, JobError
from harness.patching import around, replace, replaced

SOURCE = Path(harness.__file__).parent
LISTED = Path(__file__).with_name("patches.txt")
LIBRARIES = {"paddle", "paddlenlp", "paddleformers", "coverage"}


def modules():
    return {path.relative_to(SOURCE): ast.parse(path.read_text()) for path in sorted(SOURCE.rglob("*.py"))}


def imported_from(tree, packages):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if (getattr(node, "module", None) or alias.name).startswith(tuple(packages)):
                    yield alias.asname or alias.name.partition(".")[0]


def patches():
    for path, tree in modules().items():
        helpers = set(imported_from(tree, ["harness.patching"])) & {"around", "replace", "replaced"}
        calls = [n for n in ast.walk(tree) if isinstance(n, ast.Call) and ast.unparse(n.func) in helpers]
        for owner, name, *_ in (call.args for call in calls):
            attribute = name.value if isinstance(name, ast.Constant) else f"<{ast.unparse(name)}>"
            yield f"{path}: {ast.unparse(owner)}.{attribute}"


def test_every_patch_is_listed():
    assert sorted(set(patches())) == LISTED.read_text().splitlines()


def test_nothing_is_patched_without_the_helper():
    for path, tree in modules().items():
        foreign = set(imported_from(tree, LIBRARIES))
        assert not set(imported_from(tree, ["unittest"])), path
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                target = node
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr":
                target = node.args[0]
            else:
                continue
            assert re.match(r"\w*", ast.unparse(target))[0] not in foreign, f"{path}:{node.lineno}"


def test_a_target_that_has_moved_is_named():
    with pytest.raises(HarnessError, match=r"relies on re\.moved, which does not exist"):
        replace(re, "moved", None)


def test_a_patch_that_is_never_called_is_named():
    owner = SimpleNamespace(double=lambda x: 2 * x)
    patch = around(owner, "double")(lambda double, x: double(x) + 1)
    with pytest.raises(HarnessError, match=r"SimpleNamespace\.double, which was never called"):
        patch.require_call()
    with replaced(owner, "double", abs):
        assert owner.double(-3) == 3
    assert owner.double(3) == 7
    patch.require_call()


def test_a_clip_that_hides_its_norm_fails(launch):
    def train(rank):
        import paddle

        from harness.paddle import watch

        paddle.nn.ClipGradByGlobalNorm._dygraph_clip = lambda self, pairs: pairs
        model = paddle.nn.Linear(3, 2)
        optimizer = paddle.optimizer.SGD(0.1, model.parameters(), grad_clip=paddle.nn.ClipGradByGlobalNorm(1))
        recorder = watch(rank, model, optimizer)
        (loss := model(paddle.ones([3])).sum()).backward()
        optimizer.step()
        recorder.step(loss)

    with pytest.raises(JobError, match="square root in the gradient clip, which was never called"):
        launch(train, "single")


def test_a_script_whose_argument_was_renamed_fails(launch, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "from paddlenlp.trainer import TrainingArguments\n"
        "arguments = object.__new__(TrainingArguments)\n"
        "del TrainingArguments.sep_parallel_degree\n"
        "arguments.__post_init__()\n"
    )
    with pytest.raises(
        JobError, match="the argument sep_parallel_degree, which TrainingArguments does not have"
    ):
        launch(harness.Script(script), "single")
