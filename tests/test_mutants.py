"""The mutation benchmark's operators, and its planting."""

import ast
import importlib
import sys

import pytest

from benchmarks.mutants.operators import as_edit, mutants_of
from benchmarks.mutants.planting import Planting
from harness.launch import Hook, Launcher


def edits(tmp_path, source):
    (tmp_path / "m.py").write_text(source)
    return [(m.operator, as_edit(m, tmp_path)[1]) for m in mutants_of("m.py", source)]


@pytest.mark.parametrize(
    ("statement", "operator", "edited"),
    [
        ("dist.all_reduce(x)", "drop a collective", "None"),
        ("y = f('é', ScatterOp.apply(\n x))", "drop a collective", "y = f('é', x)"),
        ("mark_as_sequence_parallel_parameter(w)", "drop a mark", "None"),
        ("w.is_distributed = True", "drop a mark", "w.is_distributed = False"),
        ("op = dist.ReduceOp.SUM", "change a reduce op", "op = dist.ReduceOp.MAX"),
        ("g = hcg.get_model_parallel_group()", "change a group", "g = hcg.get_data_parallel_group()"),
        ("f(x, group=g)", "change a group", "f(x, group=None)"),
        ("concat(x, axis=-1)", "change an axis", "concat(x, axis=0)"),
        ("p = [dist.Shard(0)]", "change an axis", "p = [dist.Shard(1)]"),
        ("partial(fn, is_column=True)", "change an axis", "partial(fn, is_column=False)"),
        ("n = heads // config.tensor_parallel_degree", "change a degree", "n = heads // 1"),
        ("n = dist.get_world_size()", "change a degree", "n = 1"),
    ],
)
def test_each_operator_makes_its_edit_and_moves_no_line(tmp_path, statement, operator, edited):
    source = f"def f():\n    {statement}\n    return 0\n"
    [(found, text)] = edits(tmp_path, source)
    assert found == operator
    assert ast.dump(ast.parse(text)) == ast.dump(ast.parse(f"def f():\n    {edited}\n    return 0\n"))
    assert text.count("\n") == source.count("\n")


@pytest.mark.parametrize(
    "source",
    [
        "n = world_size",
        "def f(n=world_size): pass",
        "def f(): print(f'{world_size}')",
        "def f(): self.world_size = 2",
        "def f(): w.is_distributed = False",
        "def f(): return paddle.broadcast_to(paddle.scatter(x, i, y), shape)",
    ],
)
def test_what_is_no_site_gets_no_mutant(tmp_path, source):
    assert edits(tmp_path, source) == []


def test_a_mutant_of_a_file_that_has_changed_is_refused(tmp_path):
    [mutant] = mutants_of("m.py", "def f(): return world_size")
    (tmp_path / "m.py").write_text("def f(): return rank")
    with pytest.raises(LookupError, match="does not have 'world_size'"):
        as_edit(mutant, tmp_path)


VICTIM = """
def hidden(function):
    return lambda *arguments: function(*arguments)

class Layer:
    @staticmethod
    @hidden
    def share(n, world_size):
        return n and n // world_size
"""


class Preload(Hook):
    def warm(self, device):
        importlib.import_module("victim")


@pytest.mark.parametrize("hooks", [[], [Preload()]], ids=["imported-by-the-job", "preloaded"])
def test_a_planted_mutant_runs_in_its_rank_only(tmp_path, monkeypatch, hooks):
    (tmp_path / "victim.py").write_text(VICTIM)
    (tmp_path / "copy").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    [mutant] = mutants_of("victim.py", VICTIM)
    planting = Planting.of(mutant, tmp_path, tmp_path / "copy")

    def share(n):
        return lambda spec: importlib.import_module("victim").Layer.share(n, 2)

    with Launcher(hooks=hooks) as launcher:

        def run(job):
            return *launcher.run(job, 1, folder=tmp_path / "logs", timeout=60), planting.evaluated.exists()

        assert run(lambda spec: planting.run(share(0), spec)) == (0, False)
        assert run(lambda spec: planting.run(share(8), spec)) == (8, True)
        assert run(share(8))[0] == 4
    assert "victim" not in sys.modules
