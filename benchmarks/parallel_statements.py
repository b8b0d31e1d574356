"""How many of the statements that changed between two releases of PaddleNLP are parallel.

It downloads both wheels with pip, unless FOLDER has them. --sample prints statements from each side to read.

python benchmarks/parallel_statements.py FOLDER [--old 3.0.0b3] [--new 3.0.0b4] [--sample 40] [--seed 0]
"""

import argparse
import random
import subprocess
import sys
import time
import zipfile
from collections import Counter
from pathlib import Path

from harness.coverage.parallel.edits import find_edits
from harness.coverage.parallel.package import Package


def release(folder, version):
    """The text of each Python file, by path."""
    pattern = f"paddlenlp-{version}-*.whl"
    if not any(folder.glob(pattern)):
        download = ["download", "--quiet", "--no-deps", f"--dest={folder}", f"paddlenlp=={version}"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    with zipfile.ZipFile(next(folder.glob(pattern))) as wheel:
        return {name: wheel.read(name) for name in wheel.namelist() if name.endswith(".py")}


def show(edit, files):
    statement = edit.statement
    lines = files[statement.path].decode().splitlines()[statement.lines.start - 1 : statement.lines.stop - 1]
    deletion = " (beside a deletion)" if edit.deletion else ""
    print(f"{statement.path}:{statement.lines.start} {statement.owner}{deletion}: {edit.reason or 'plain'}")
    print("    " + " ".join(line.strip() for line in lines)[:200])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--old", default="3.0.0b3")
    parser.add_argument("--new", default="3.0.0b4")
    parser.add_argument("--sample", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    old, new = (release(options.folder, version) for version in (options.old, options.new))
    changed = {path for path in old.keys() | new.keys() if old.get(path) != new.get(path)}

    started = time.process_time()
    edits = find_edits(Package(old, old.get), Package(new, new.get), changed)
    seconds = time.process_time() - started
    sides = {"parallel": [e for e in edits if e.reason], "plain": [e for e in edits if not e.reason]}
    print(f"{len(changed)} files, {len(edits)} changed statements, found in {seconds:.0f} s of CPU time")
    print(
        f"{len(sides['parallel'])} are parallel, {sum(e.deletion for e in sides['parallel'])} by a deletion"
    )
    statements = (edit.subject for edit in sides["parallel"])
    print(dict(Counter(s.kind if "cpu" in s.reachable.devices else "other hardware" for s in statements)))
    for name, side in sides.items() if options.sample else ():
        print(f"\n{options.sample} of the {len(side)} {name} statements")
        for edit in random.Random(options.seed).sample(side, options.sample):
            show(edit, new)


if __name__ == "__main__":
    main()
