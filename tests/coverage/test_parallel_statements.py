"""Which statements are parallel, and which of them a patch changes."""

import ast
from textwrap import dedent

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.coverage.parallel.edits import find_edits
from harness.coverage.parallel.package import Package


def package(files):
    files = files if isinstance(files, dict) else {"pkg/a.py": files}
    return Package(files, lambda path: dedent(files[path]).encode())


def last(files):
    """The last statement of pkg/a.py, and why it is parallel."""
    statement = (source := package(files)).statements("pkg/a.py")[-1]
    return statement, source.why_parallel(statement)


@pytest.mark.parametrize(
    "source",
    [
        "import paddle.distributed as d\ndef f(x):\n    d.send(x)\n    return x",
        "from paddle.distributed import gather as g\ndef f(x):\n    g(x)\n    return x",
        "def f(x):\n    from paddle.distributed import fleet as z\n    z.init()\n    return x",
        "from .tensor_parallel_utils import cut\ndef f(x):\n    return cut(x)",
        "def column(x, w, tp, index):\n    return x @ w",
        "def f(x, rank):\n    return x",
        "def f(x, tp):\n    return x.sum(COLUMN)\nROW, COLUMN = 0, 1",
        "def f(x, tp):\n    return AXES[x]\nAXES = dict(MORE)\nMORE = {}\nMORE.update(a=1)",
        "def f(x, sp):\n    return x",
        "def f(vocab_size, rank):\n    return vocab_size",
        "def f(tp):\n    with open('x') as fp:\n        return fp",
        "import paddle\nadd_up = paddle.distributed.all_reduce\ndef f(x):\n    add_up(x)",
        "class A:\n    def sync(self):\n        dist.barrier()\n    def g(self):\n        self.sync()",
        "def f(x, lora_rank, local_rank):\n    return x",
        "def f(self):\n    n = self.config.sequence_parallel\n    return 1",
        "def f(c):\n    n = getattr(c, 'tensor_parallel_degree', 1)\n    return n",
        "import os\ndef f():\n    return os.environ['RANK']",
        "def f(x, mesh):\n    def inner(y):\n        return y",
        "@wrap(world_size=2)\ndef f(x):\n    return x",
        "class RowParallelLinear:\n    def forward(self, x):\n        return x",
        "class Head(ColumnParallelLinear):\n    def forward(self, x):\n        return x",
        "class DecoderLayerPipe:\n    axis = 1",
        "def f(x, tp):\n    return x.sum(AXIS)\nAXIS = 1",
        "class A:\n    def f(self, tp):\n        return self.axis\n    axis = 1",
        "def f(w, world_size):\n    return cut(w, world_size)\ndef cut(w, n):\n    return w[:n]",
        "def f(w, c):\n    if c.sequence_parallel:\n        w = flip(w)\ndef flip(w):\n    return w.T",
        {"pkg/a.py": "AXIS = 1", "pkg/b.py": "from .a import AXIS as K\ndef f(x, tp):\n    return x[K]"},
        {
            "pkg/a.py": "def cut(w, n):\n    return w",
            "pkg/b.py": "import pkg\ndef f(tp):\n    pkg.cut(1, tp)",
        },
    ],
    ids=repr,
)
def test_parallel(source):
    assert last(source)[1]


@pytest.mark.parametrize(
    "source",
    [
        "def f(x, lora_rank):\n    return x",
        "class LoRALinear:\n    def __init__(self, rank):\n        self.rank = rank",
        "def f(x):\n    rank = len(x.shape)\n    return rank",
        "import paddle\ndef f(x):\n    return paddle.rank(x) + paddle.gather(x, 0) + x.broadcast_to([2])",
        "def bpe(self, pair):\n    rank = self.bpe_ranks[pair]\n    return rank",
        "def f(self):\n    return self.sp_model.encode(self.sep_token)",
        "def is_control(char):\n    cp = ord(char)\n    return cp < 32",
        "def f(config):\n    return MPNetModel(config), PPMiniLMModel(config)",
        "def f1(tp, fp, fn):\n    return 2 * tp / (2 * tp + fp + fn)",
        "import multiprocessing as mp\ndef f():\n    return mp.Pool(), mp.Barrier(2)",
        "import paddle\ndef f(a, b):\n    dist = paddle.meshgrid(a, b)\n    return dist",
        "def f(shard_file, max_shard_size, config):\n    return config.parallel_attn",
        'def f(x):\n    """Works on any rank."""\n    # fleet\n    return "all ranks"',
        "def f(x, tp):\n    return double(x)\ndef double(x):\n    return 2 * x",
        "class A:\n    def f(self, tp): ...\n    def g(self):\n        return 1",
        {"pkg/a.py": "AXIS = 1", "pkg/x/a.py": "AXIS = 2\ndef f(x, tp):\n    return x[AXIS]"},
        {"pkg/a.py": "AXIS = 1", "pkg/b.py": "AXIS = 2\ndef f(x, tp):\n    return x[AXIS]"},
    ],
    ids=repr,
)
def test_plain(source):
    assert last(source)[1] is None


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("raise ValueError(tp)", "raise"),
        ("if tp < 1:\n        raise ValueError(tp)", "raise"),
        ("assert tp > 0", "raise"),
        ("if tp == 0:\n        self.logger.warning_once('x')", "logging"),
        ("print(tp)", "logging"),
        ("print(dist.all_reduce(tp))", "code"),
        ("assert dist.barrier()", "code"),
        ("tp.log()", "code"),
        ("if tp:\n        print(tp)\n        tp += 1", "code"),
    ],
)
def test_kinds(body, kind):
    assert package(f"def f(tp):\n    {body}\n    return 1").statements("pkg/a.py")[1].kind == kind


@pytest.mark.parametrize(
    ("condition", "inside", "otherwise"),
    [
        ("get_env_device() == 'xpu'", "", "cpu gpu"),
        ("get_env_device() not in ['npu', 'mlu']", "cpu gpu", ""),
        ("get_env_device() in ('gpu', 'xpu')", "gpu", "cpu"),
        ("paddle.is_compiled_with_cuda() and x", "gpu", "cpu gpu"),
        ("paddle.is_compiled_with_xpu() or x", "cpu gpu", "cpu gpu"),
        ("not paddle.is_compiled_with_xpu()", "cpu gpu", ""),
        ("self.input == 'output' or n_gpu", "cpu gpu", "cpu gpu"),
    ],
)
def test_branches_for_other_hardware(condition, inside, otherwise):
    branches = package(f"if {condition}:\n    a()\nelse:\n    b()").statements("pkg/a.py")[1:]
    assert [" ".join(sorted(each.reachable.devices)) for each in branches] == [inside, otherwise]


def test_what_only_one_card_can_reach():
    source = "def f(g):\n  if g.nranks > 2:\n    return 1\n  if g.nranks > 1:\n    return 2\n  return 3"
    reachable = [each.reachable.on_several_ranks for each in package(source).statements("pkg/a.py")]
    assert reachable == [True] * 5 + [False]


OPS = '''\
import paddle.distributed as dist

AXIS = 1

@checked(strict=True)
def average(tensor, group, scale=1):
    """The mean over the ranks."""
    count = dist.get_world_size(group)
    dist.all_reduce(
        tensor,
        op=dist.ReduceOp.SUM,
    )
    if group.sequence_parallel:
        tensor = tensor.flip(AXIS)
        tensor = tensor * scale
    return tensor / count

class Layer:
    def _part(self, tp):
        return self.weight[tp]

    def forward(self, x):
        return average(x, self._part(self.tp))
'''
USER = "from pkg.a import average\ndef step(x):\n    return average(x, None)\n"
AVERAGE = OPS[OPS.index("@checked") : OPS.index("class Layer")]


def edits(head, base=None):
    base = base or {"pkg/a.py": OPS, "pkg/b.py": USER}
    head = {path: text for path, text in (base | head).items() if text is not None}
    changed = {path for path in base | head if base.get(path) != head.get(path)}
    return [edit for edit in find_edits(package(base), package(head), changed) if edit.reason]


def replaced(*words, text=OPS):
    for old, new in zip(words[::2], words[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return {"pkg/a.py": text}


@pytest.mark.parametrize(
    ("head", "lines", "proof"),
    [
        (replaced("SUM", "MAX"), [9], {9, 10, 11, 12}),
        (replaced("scale=1", "scale=2"), [5], set(range(7, 17))),
        (replaced("strict=True", "strict=False"), [5], set(range(7, 17))),
        (replaced("tensor, group, scale", "group, tensor, scale"), [5], set(range(7, 17))),
        (replaced("AXIS = 1", "AXIS = 0"), [3], {14}),
        (replaced("class Layer:", "class Layer(Other):"), [18], {20, 23}),
        (replaced("paddle.distributed as", "paddle.distributed.stream as"), [8, 9], {8}),
        (replaced("        tensor = tensor * scale", "    tensor = tensor * scale"), [14, 15], {14}),
        (replaced("/ count", "* count  # pragma: no cover"), [16], {16}),
        (
            replaced("(self, tp):\n        return self.weight[tp]", "(self, n):\n        return 0"),
            [19, 20],
            {20},
        ),
        (replaced("(self, tp):\n        return self.weight[tp]", "(self, tp): return 0"), [19], set()),
    ],
)
def test_an_edit_counts_for_its_statement_and_an_import_proves_nothing(head, lines, proof):
    found = edits(head)
    assert [edit.statement.lines.start for edit in found] == lines
    assert {line for _, line in found[0].proof} == proof


@pytest.mark.parametrize(
    "head",
    [
        replaced("The mean over the ranks.", "Better.\n\n    Longer.", "tensor,\n", "tensor,  # in place\n"),
        {"pkg/a.py": ast.unparse(ast.parse(OPS))},
        replaced("scale=1):", "scale: int = 1) -> 'Tensor':"),
        replaced("as dist", "as d", "dist.", "d."),
        replaced("count", "size", "scale", "factor"),
        replaced("_part", "_slice"),
        replaced("AXIS", "DIMENSION", "Layer", "Block"),
        replaced("average", "mean") | {"pkg/b.py": USER.replace("average", "mean")},
        {"pkg/a.py": OPS.replace(AVERAGE, "") + AVERAGE},
        {"pkg/a.py": None, "pkg/c.py": OPS, "pkg/b.py": USER.replace("pkg.a", ".c")},
        {
            "pkg/a.py": f"from .c import average\n{OPS[OPS.index('class') :]}",
            "pkg/c.py": OPS[: OPS.index("class")],
        },
        {"pkg/a.py": None, "pkg/b.py": None},
        {"pkg/a.py": f"{OPS}\ndef double(x):\n    return 2 * x\n"},
    ],
)
def test_harmless(head):
    assert edits(head) == []


@pytest.mark.parametrize(
    ("head", "where", "needs"),
    [
        (replaced(OPS[OPS.index("    dist.all") : OPS.index("    if group")], ""), ("average", 9), ""),
        (replaced("        tensor = tensor * scale\n", ""), ("average", 14), ""),
        (
            replaced(OPS[OPS.index("    if group") : OPS.index("    return tensor")], ""),
            ("average", 13),
            "sp",
        ),
        (
            replaced("tensor = tensor.flip(AXIS)\n        tensor = tensor * scale", "pass"),
            ("average", 14),
            "",
        ),
        (replaced("count = dist.get_world_size(group)", "print(group)"), ("average", 9), ""),
        (replaced(OPS[OPS.index("    def _part") : OPS.index("    def forward")], ""), ("Layer", 18), "tp"),
        ({"pkg/a.py": None}, ("step", 3), ""),
        ({"pkg/a.py": None, "pkg/c.py": OPS}, ("step", 3), ""),
    ],
)
def test_a_deletion_counts_against_what_it_left(head, where, needs):
    (edit,) = [edit for edit in edits(head) if edit.deletion]
    assert ((edit.statement.owner, edit.statement.lines.start), " ".join(edit.needs)) == (where, needs)


def test_taking_out_the_last_parallel_name_is_a_parallel_edit():
    base = {"pkg/a.py": "def f(x):\n    dist.all_reduce(x)\n    return x\n"}
    assert [edit.deletion for edit in edits({"pkg/a.py": "def f(x):\n    return x\n"}, base)] == [True]


def test_code_that_is_kept_only_for_gpus_is_deleted_for_the_rest():
    head = replaced("    count = dist", "    if is_cuda():\n        count = dist")
    assert [edit.subject.reachable.devices for edit in edits(head) if edit.deletion] == [{"cpu", "gpu"}]


def test_every_parallel_statement_of_a_folder(tmp_path):
    (tmp_path / "a.py").write_text("AXIS, X = 0, 1\nY = 2\ndef f(x, tp):\n    return x[\n        AXIS]\n")
    found = Package.in_folder(tmp_path, ["a.py"]).parallel_statements()
    assert [list(statement.lines) for statement in found] == [[1], [3], [4, 5]]


@pytest.mark.parametrize("instead", ["x", "abs(x)"])
def test_dropping_a_call_of_parallel_code_is_a_parallel_edit(instead):
    (edit,) = edits({"pkg/b.py": USER.replace("average(x, None)", instead)})
    assert (edit.statement.owner, edit.reason) == ("step", "uses average")


def test_a_rename_that_a_caller_would_miss_is_an_edit():
    base = {"pkg/a.py": OPS, "pkg/b.py": USER.replace("None", "None, scale=2")}
    assert edits(replaced("scale", "factor"), base)
    assert edits(replaced("def forward", "def forwards"))


@given(st.lists(st.integers(0, 5), max_size=6), st.lists(st.integers(0, 5), max_size=6))
def test_any_other_sequence_of_statements_is_an_edit(before, after):
    def source(numbers):
        lines = [f"    if x:\n        x += {n}\n" if n % 2 else f"    x += {n}\n" for n in numbers]
        return {"pkg/a.py": f"def f(x, tp):\n{''.join(lines)}    return x\n"}

    assert bool(edits(source(after), source(before))) == (before != after)
