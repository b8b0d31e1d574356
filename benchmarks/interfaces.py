"""Every interface that users call, small and large, in units of what one stock rank takes to start.

    python benchmarks/interfaces.py [calls] [features] [commands]

`compare` and the report from 10 to 10,000 tensors are in compare_traces.py, and `coverage` at the size of
PaddleNLP is in patch_coverage.py. large_models.py has larger models.
"""

import argparse
import functools
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from harness import Script
from harness.parity import Case, Runner, check_parity

ROOT = Path(__file__).parents[1]
TOOLS = Path(sys.executable).parent
SCRIPT = [ROOT / "examples/script/run_pretrain.py", ROOT / "examples/script/pretrain.json"]
QWEN = (ROOT / "benchmarks/qwen_script.py", "--output_dir", "out", "--per_device_train_batch_size", 2)
#: Each feature's flags. `resuming` also gets ``resume_under="pp2"``.
FEATURES = {
    "float32": "",
    "bfloat16": "--bf16 1 --fp16_opt_level O2",
    "float16": "--fp16 1 --fp16_opt_level O2 --scale_loss 128",
    "fused kernels": "--fused 1",
    "loading": "--load {model}",
    "evaluation": "--do_eval 1 --prediction_loss_only 1",
    "saving": "--save saved --save_strategy steps --unified_checkpoint 1",
    "resuming": "--unified_checkpoint 1",
}
PROJECT = {
    "pkg/__init__.py": "",
    "pkg/model.py": "def share(ranks):\n    return 1 / ranks\n",
    "test_share.py": """\
def test_share(parity):
    from pkg.model import share
    parity(lambda rank: rank.record("whole", share(rank.world_size), sum_over="dp"), "dp2")
""",
}


def seconds(work, repeat=1):
    def once():
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(repeat))


def command(*words, folder):
    return functools.partial(
        subprocess.run, list(map(str, words)), cwd=folder, check=True, capture_output=True
    )


def sizes(width, layers):
    flags = f"--vocab_size 256 --hidden_size {width} --intermediate_size {3 * width} --seq_length 32"
    return f"{flags} --num_hidden_layers {layers} --num_attention_heads 16".split()


def record_many(rank, count):
    for number in range(count):
        rank.record(f"value {number}", [number / rank.world_size] * 64, sum_over="dp")


def warm_calls(folder):
    """What a fixture's call costs once the server is up."""
    with closing(Runner(folder / "jobs")) as runner:
        case = Case(runner, "job")
        case.launch(repr, "single")
        for ranks in (2, 4, 8, 16):
            yield f"launch, {ranks} ranks", seconds(functools.partial(case.launch, repr, f"dp{ranks}"), 11)
        for count, layout in ((10, "dp2"), (10, "dp16"), (10_000, "dp2")):
            check = functools.partial(check_parity, case, functools.partial(record_many, count=count), layout)
            yield f"parity, {count} tensors, {layout}", seconds(check)
        for layout in ("tp2", "dp2-tp4-pp2"):
            check = functools.partial(check_parity, case, Script(*SCRIPT, *sizes(64, 2), "--bf16", 0), layout)
            yield f"script, 64 wide, 2 deep, {layout}", seconds(check)


def save_qwen(rank, flags, folder):
    Script(*QWEN, *flags.split(), "--save", rank.scratch / "model")(rank)
    shutil.copytree(rank.scratch / "model", folder)


def features(folder):
    """A tp2 check of a script with one feature on, each with a baseline of its own."""
    with closing(Runner(folder / "jobs")) as runner:
        case = Case(runner, "job")
        for size, (width, depth, length) in {"small": (48, 2, 16), "large": (256, 4, 128)}.items():
            common = f"--width {width} --depth {depth} --length {length} --gradient_accumulation_steps 2"
            common += " --learning_rate 0.001 --save_strategy no"
            case.launch(functools.partial(save_qwen, flags=common, folder=folder / size / "model"), "single")
            for name, flags in FEATURES.items():
                script = Script(*QWEN, *f"{common} {flags}".format(model=folder / size / "model").split())
                second = "pp2" if name == "resuming" else None
                check = functools.partial(check_parity, case, script, "tp2", resume_under=second)
                yield f"{name}, {size}", seconds(check)


def commands(folder):
    run = functools.partial(command, folder=folder)
    git = functools.partial(run, "git", "-c", "user.name=benchmark", "-c", "user.email=b@example.invalid")
    git("init")()
    git("commit", "--allow-empty", "--no-gpg-sign", "-m", "base")()
    for name, text in PROJECT.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    multigpu = functools.partial(run, TOOLS / "multigpu")
    steps = {
        "--help": multigpu("--help"),
        "collection": run(TOOLS / "pytest", "--collect-only", ROOT / "cases"),
        "doctor": multigpu("doctor"),
        "record, one card": multigpu("record", "-o", "one", *SCRIPT, *sizes(64, 2)),
        "record, tp2": multigpu("record", "-o", "two", "--layout", "tp2", *SCRIPT, *sizes(64, 2)),
        "compare": multigpu("compare", "one", "two"),
        "gate, one case": multigpu("gate", "--base", "HEAD", "--", "test_share.py"),
        "coverage": multigpu("coverage", "--base", "HEAD", "--report", ".multigpu/coverage.xml"),
    }
    return ((name, seconds(step)) for name, step in steps.items())


PARTS = {"calls": warm_calls, "features": features, "commands": commands}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := set(parts) - PARTS.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    unit = seconds(command(sys.executable, "-c", "import paddlenlp.trainer", folder=ROOT), 3)
    print(f"{'importing PaddleNLP':<40}{unit:7.3f} s")
    for part in parts:
        with tempfile.TemporaryDirectory() as folder:
            for name, took in PARTS[part](Path(folder)):
                print(f"{name:<40}{took:7.3f} s {took / unit:7.2f} imports", flush=True)


if __name__ == "__main__":
    main()
