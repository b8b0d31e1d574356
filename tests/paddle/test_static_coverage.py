"""Lines that run as `to_static`'s rewritten copies are credited to their source, and no others are."""

import importlib
import sys
import textwrap

import pytest

BRANCHING = """\
import paddle


def helper(x, flag):
    if flag:
        return x + 1
    x = x * 2
    return x


def never_called(x):
    return x - 1


class Net(paddle.nn.Layer):
    def forward(self, x, mode):
        '''A docstring.'''
        total = [
            x,
            x * 2,
        ]
        if mode == 0:
            x = helper(x, True)
        elif mode == 1:
            x = helper(x, False)
        elif mode == 9:
            x = never_called(x)
        else:
            x = x + 3
        for i in range(mode + 1):
            if i == 1:
                continue
            if i == 2:
                break
            x = x + i
        while mode > 4:
            mode -= 1
        try:
            total[mode]
        except IndexError:
            x = x + 5
        finally:
            x = x * 1

        def inner(y):
            if mode:
                return y
            return -y

        if mode == 1:
            return x
        return inner(x) + total[0]


class Decided(paddle.nn.Layer):
    def forward(self, x, mode):
        if x.sum() > 0:
            x = x + 1
        else:
            x = x - 1
        return x
"""


def lines_run(path, call):
    import coverage

    measurement = coverage.Coverage(data_file=None, config_file=False, include=[str(path)])
    with measurement.collect():
        result = call()
    _, statements, _, missing, _ = measurement.analysis2(str(path))
    return set(statements) - set(missing), result


def run_layer(name, mode, *, static):
    def job(rank):
        import paddle

        module = importlib.import_module("subject")
        layer = getattr(module, name)()
        layer = paddle.jit.to_static(layer, full_graph=True) if static else layer
        return lines_run(module.__file__, lambda: layer(paddle.ones([2]), mode).tolist())

    return job


@pytest.fixture
def subject(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "subject.py").write_text(BRANCHING)
    return tmp_path / "subject.py"


@pytest.mark.parametrize("mode", [0, 1, 3])
def test_a_static_run_is_credited_with_the_lines_of_an_eager_run(launch, subject, mode):
    [eager] = launch(run_layer("Net", mode, static=False), "single")
    assert launch(run_layer("Net", mode, static=True), "single") == [eager]
    assert len(eager[0]) > 10


def test_neither_way_is_credited_where_a_tensor_decides(launch, subject):
    [(eager, _)] = launch(run_layer("Decided", 0, static=False), "single")
    [(static, _)] = launch(run_layer("Decided", 0, static=True), "single")
    assert eager - static == {BRANCHING.splitlines().index("            x = x + 1") + 1}
    assert static < eager


def test_the_compiled_llama_is_credited_with_no_line_that_the_eager_one_skips(launch):
    from cases.recipe import Recipe

    def job(rank):
        from cases.llama_pir_sp import jobs

        path = sys.modules[jobs.LlamaForCausalLM3DAuto.__module__].__file__
        lines, _ = lines_run(path, lambda: jobs.parallel_loop(rank, Recipe(steps=1)))
        with open(path) as source:  # noqa: PTH123
            return {(n, text.strip()) for n, text in enumerate(source, 1) if n in lines}

    eager, static = (launch(job, layout)[0] for layout in ("tp2-sp", "tp2-sp-pir"))
    # The criterion asks whether it is being compiled, and has a line for each answer.
    assert [text[:31] for _, text in static ^ eager] == ["masked_lm_loss = self.loss_func"] * 2
    assert len(static) > 200


def test_the_cache_of_rewritten_copies_hides_no_edit(launch, subject, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run():
        return launch(run_layer("Net", 0, static=True), "single")[0]

    def copies():
        return len(list(tmp_path.glob("cache/**/to_static/*")))

    lines, _ = cold = run()
    written = copies()
    assert (run(), copies()) == (cold, written)
    assert written > 0

    for old, new in [("return x + 1", "return x + 7"), ("x = x * 1", "x = x * 3")]:  # A helper; the model.
        subject.write_text(BRANCHING.replace(old, new, 1))
        assert run() == launch(run_layer("Net", 0, static=False), "single")[0] != cold
    subject.write_text("\n\n" + BRANCHING)
    assert run()[0] == {line + 2 for line in lines}


def test_an_error_in_a_rewritten_copy_names_the_source_line(launch, subject):
    from harness import JobError

    subject.write_text(
        textwrap.dedent("""\
        import paddle

        class Net(paddle.nn.Layer):
            def forward(self, x, mode):
                x = x + 1
                return x.reshape([7])
        """)
    )
    with pytest.raises(JobError, match=r'subject\.py", line 6'):
        launch(run_layer("Net", 0, static=True), "single")


def test_an_op_that_fails_as_a_program_runs_names_its_line_and_python_still_gets_whole_stacks(launch):
    from harness import JobError

    def job(rank):
        import traceback

        import paddle

        def pick(values, at):
            return paddle.gather(values, at)

        def nested(depth):
            return nested(depth - 1) if depth else len(traceback.extract_stack())

        assert nested(30) > 30
        paddle.jit.to_static(pick, full_graph=True)(paddle.ones([2]), paddle.to_tensor([7]))

    with pytest.raises(
        JobError, match=r"(?s)In transformed code.*in pick\n.*return paddle.gather.*<--- HERE"
    ):
        launch(job, "single")
