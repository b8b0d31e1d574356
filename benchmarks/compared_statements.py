"""The share of PaddleNLP's parallel statements that a passing comparison of the built-in cases runs.

A statement is parallel, and counts as compared, by the gate's own rules. As there, those that only raise
or log, and those under a condition that no CPU rank meets, are left out. The last column also leaves
out the code in OTHER_HARDWARE.

It runs the gate on a copy of the installed package, once for each folder of cases, and keeps what ran in
OUTPUT. A folder that is there is not run again, unless --only names it. OUTPUT/FOLDER.json lists the passing
`comparisons`, each with its `case`, `layout` and `seconds`, and the lines of its `ranks` and `baselines`.

python benchmarks/compared_statements.py OUTPUT [--only FOLDER ...] [--gaps 15] [--show FILE]
"""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
from collections import Counter, defaultdict
from pathlib import Path

from harness.builtin import cases_folder
from harness.coverage.parallel.package import Package
from harness.coverage.patch.checkout import Checkout
from harness.gate.evidence import as_executed
from harness.gate.gather import gather
from harness.gate.plan import plan_runs
from harness.gate.protocol import Shard
from harness.gate.pytest_settings import PytestSettings
from harness.gate.target import Target

PACKAGE = "paddlenlp"
FIRST_RELEASE = ("bloom", "bugs", "kto", "llama_pir_sp", "moe", "one_card", "pipeline")
#: Code that no CPU can run, by the start of its path and function, with what it needs.
OTHER_HARDWARE = {
    "experimental/": "the CUDA package paddlenlp_ops",
    "transformers/auto/modeling.py:AutoInferenceModelForCausalLM": "the models of experimental/",
    "transformers/mc2_parallel_linear.py": "Ascend's paddle_custom_device",
    "transformers/fused_a2a.py": "DeepEP's CUDA kernels",
    "transformers/token_dispatcher.py": "DeepEP's CUDA kernels",
    "peft/lora/lora_quantization_layers.py": "the CUDA kernel weight_only_linear",
}


def copy_package(root):
    """A repository that holds the installed package."""
    if not root.exists():
        installed = importlib.util.find_spec(PACKAGE).submodule_search_locations[0]
        shutil.copytree(installed, root / PACKAGE)
        (root / ".gitignore").write_text("__pycache__\n")
        git = ["git", "-C", root, "-c", "user.name=benchmark", "-c", "user.email=benchmark@localhost"]
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "The installed package"]):
            subprocess.run([*git, *command], check=True)
    return Checkout.around(root)


def run_folder(checkout, files, folder, output):
    """Store the lines that the folder's passing comparisons ran: on their ranks, and in their baselines."""
    os.chdir(checkout.root)
    arguments = ["-m", "not multigpu_known_bug", folder]  # Those fail, so none of their lines count.
    settings = PytestSettings.read(checkout, checkout.head, arguments)
    runs = plan_runs(checkout, arguments, settings)
    target = Target.of(checkout, [PACKAGE], None, files)
    evidence = gather(target, runs, settings, output / folder, Shard(), (), ())
    seconds = {case.id: case.seconds for case in evidence.results.cases}
    comparisons = [
        {
            "case": job.case,
            "layout": job.layout,
            "seconds": seconds[job.case],
            "ranks": line_numbers(job.lines),
            "baselines": line_numbers(job.baseline_lines),
        }
        for job in evidence.jobs
        if job.compared
    ]
    outcomes = Counter(case.outcome for case in evidence.results.cases)
    (output / f"{folder}.json").write_text(json.dumps({"comparisons": comparisons, "outcomes": outcomes}))


def line_numbers(encoded):
    return {path: sorted(ran.numbers()) for path, ran in as_executed(encoded).items()}


def compared(proofs, runs):
    """Only a baseline can take the branch for a world of one rank."""
    comparisons = [each for run in runs for each in run["comparisons"]]
    ranks, baselines = (
        {(path, line) for each in comparisons for path, lines in each[side].items() for line in lines}
        for side in ("ranks", "baselines")
    )
    return {
        statement
        for statement, proof in proofs.items()
        if proof & ranks or (not statement.reachable.on_several_ranks and proof & baselines)
    }


def needs(statement, place):
    return f"{statement.path}:{statement.owner}".startswith(f"{PACKAGE}/{place}")


def share(statements, side):
    return (
        f"{len(statements & side):,} ({len(statements & side) / len(statements):.1%})" if statements else "-"
    )


def print_shares(statements, on_cpu, before, after):
    packages = defaultdict(set)
    for statement in statements:
        packages[statement.path.split("/")[1]].add(statement)
    print(
        "| Package | Parallel statements | First release's folders | All folders | Without other hardware |"
    )
    print("|---|---|---|---|---|")
    for name, own in sorted({**packages, "all": set(statements)}.items(), key=lambda item: -len(item[1])):
        shares = (
            share(own, before),
            share(own, after),
            f"{share(own & on_cpu, after)} of {len(own & on_cpu):,}",
        )
        print(f"| {name} | {len(own):,} | {' | '.join(shares)} |")
    print("\n| Other hardware | Statements | Needs |\n|---|---|---|")
    for place, reason in OTHER_HARDWARE.items():
        print(f"| {place} | {sum(needs(statement, place) for statement in statements):,} | {reason} |")


def print_gaps(statements, after, count, show):
    totals = Counter(statement.path for statement in statements)
    left = [statement for statement in statements if statement not in after]
    print("\nThe largest gaps")
    for path, missing in Counter(statement.path for statement in left).most_common(count):
        print(f"{missing:5} of {totals[path]:<5} {path}")
    for (path, owner), missing in Counter((s.path, s.owner) for s in left if show and show in s.path).items():
        print(f"{missing:5} {path}: {owner}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", nargs="*", help="run these folders of cases, and no others")
    parser.add_argument("--gaps", type=int, default=15, help="how many files to list")
    parser.add_argument("--show", help="list the uncompared functions of the files whose path has this")
    options = parser.parse_args()
    checkout = copy_package(options.output / "checkout")
    package = Package.in_folder(checkout.root, [path for path in checkout.files if path.endswith(".py")])
    proofs = {
        statement: package.proof(statement)
        for statement in package.parallel_statements()
        if statement.kind not in ("raise", "logging") and "cpu" in statement.reachable.devices
    }
    folders = sorted({test.parent.name for test in cases_folder().glob("*/test_*.py")} - {"formers"})
    stored = {folder: options.output / f"{folder}.json" for folder in folders}
    files = {path for proof in proofs.values() for path, _ in proof}
    for folder in [f for f in folders if not stored[f].exists()] if options.only is None else options.only:
        run_folder(checkout, files, folder, options.output)

    runs = {folder: json.loads(file.read_text()) for folder, file in stored.items() if file.exists()}
    for folder in folders:
        print(f"{folder}: {runs[folder]['outcomes'] if folder in runs else 'not run'}")
    before = compared(proofs, [run for folder, run in runs.items() if folder in FIRST_RELEASE])
    after = compared(proofs, runs.values())
    on_cpu = {each for each in proofs if not any(needs(each, place) for place in OTHER_HARDWARE)}
    print_shares(proofs, on_cpu, before, after)
    print_gaps(on_cpu, after, options.gaps, options.show)


if __name__ == "__main__":
    main()
