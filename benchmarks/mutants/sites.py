"""Drawing mutants from the statements that passing comparisons run, and choosing the cases for each."""

from __future__ import annotations

import json
import random
import re
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.mutants.operators import Mutant, mutants_of
from harness.coverage.parallel.package import Package
from harness.coverage.parallel.statements import Statement
from harness.coverage.parallel.vocabulary import layout_words

#: The most cases that one mutant runs. One more could only turn a survivor red.
MAX_CASES = 6


@dataclass
class MappedCase:
    """A passing case, with what its comparisons ran."""

    id: str
    seconds: float
    #: The words of its layouts, such as "tp".
    words: set[str] = field(default_factory=set)
    #: By path, the lines of its ranks.
    lines: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))


@dataclass(frozen=True)
class Site:
    mutant: Mutant
    statement: Statement
    #: The function that each line of its file is in.
    owners: dict[int, str]
    #: Whether any baseline runs it.
    on_one_card: bool
    reaching: tuple[MappedCase, ...]


def read_sites(measured: Path, root: Path, collected: Container[str]) -> list[Site]:
    """Every mutant of the package in `root`, given the output folder of ``compared_statements.py``."""
    cases: dict[str, MappedCase] = {}
    one_card: defaultdict[str, set[int]] = defaultdict(set)
    for file in sorted(measured.glob("*.json")):
        for each in json.loads(file.read_text())["comparisons"]:
            if each["case"] not in collected:
                continue
            case = cases.setdefault(each["case"], MappedCase(each["case"], each["seconds"]))
            case.words.update(re.findall("[a-z]+", each["layout"]))
            for side, found in (("ranks", case.lines), ("baselines", one_card)):
                for path, lines in each[side].items():
                    found[path].update(lines)

    package = Package.in_folder(
        root, [str(file.relative_to(root)) for file in root.glob("paddlenlp/**/*.py")]
    )
    sites = []
    for path in sorted({path for case in cases.values() for path in case.lines}):
        mutants = mutants_of(path, (root / path).read_text())
        statements = package.statements(path) if mutants else []
        by_line = {line: statement for statement in statements for line in statement.lines}
        owners = {line: each.owner for each in statements if each.in_function for line in each.proof}
        for mutant in mutants:
            if not (statement := by_line.get(mutant.line)) or statement.kind != "code":
                continue
            ran = statement.proof
            reaching = tuple(case for case in cases.values() if ran & case.lines.get(path, set()))
            if reaching and "cpu" in statement.reachable.devices and package.why_parallel(statement):
                sites.append(Site(mutant, statement, owners, bool(ran & one_card[path]), reaching))
    return sites


def draw(sites: list[Site], count: int, seed: int) -> list[Site]:
    """A uniform sample. Each site has a lot of its own, so a few more sites change few of those drawn."""
    return sorted(sites, key=lambda site: random.Random(f"{seed} {site.mutant!r}").random())[:count]


def varied_cases(site: Site) -> list[MappedCase]:
    """Up to `MAX_CASES` of the cases that reach a site, the cheapest first.

    Each next one has the layout words that the edit and its statement name, and adds the most that is new for
    its time: a layout, a layout word, a folder of cases, a function of the site's file or a path through the
    site's own function.
    """

    def traits_of(case: MappedCase) -> set[object]:
        ran = {line: site.owners.get(line) for line in case.lines[site.mutant.path]}
        path = frozenset(line for line, owner in ran.items() if owner == site.statement.owner)
        return {*case.words, frozenset(case.words), Path(case.id).parent, *ran.values(), path}

    traits = {case.id: traits_of(case) for case in site.reaching}
    named = layout_words([site.mutant.old]) | ({"dp"} if "data_parallel" in site.mutant.old else set())
    left, chosen, seen = list(site.reaching), [], set()

    def promise(case: MappedCase) -> tuple[float, ...]:
        new = (len(traits[case.id] - seen) + 0.1) / case.seconds
        return len(named & case.words), len(site.statement.layout_words & case.words), new

    while left and len(chosen) < MAX_CASES:
        chosen.append(max(left, key=promise))
        left.remove(chosen[-1])
        seen |= traits[chosen[-1].id]
    return sorted(chosen, key=lambda case: case.seconds)
