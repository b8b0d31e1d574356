"""``python -m cases.switches.generate`` writes rows.txt, in which every two compatible choices meet."""

from typing import Any

import covertable

from .broken import BROKEN
from .space import LAYOUTS, NEEDS, REFUSED, ROWS, Row, stored_rows

FORBIDDEN = (
    *(f"{word} -{needed}" for word, needs in NEEDS.items() for needed in needs.split()),
    *REFUSED,
    *(broken.words for broken in BROKEN),
)


def allowed(row: Row) -> bool:
    return not any(map(row.has, FORBIDDEN))


def _row(choices: dict[str, Any]) -> Row:
    return Row(choices["layout"], frozenset(word for word in NEEDS if choices.get(word)))


def _forbid(words: str) -> dict[str, Any]:
    switches = [word for word in (word.lstrip("-") for word in words.split()) if word in NEEDS]
    return {"operator": "fn", "requires": ["layout", *switches], "evaluate": lambda c: not _row(c).has(words)}


if __name__ == "__main__":
    factors = {"layout": list(LAYOUTS), **{word: [False, True] for word in NEEDS}}
    # The stored rows stay while they are allowed, so a new switch adds rows and changes none.
    kept = [
        {"layout": r.layout} | {word: word in r.on for word in NEEDS} for r in stored_rows() if allowed(r)
    ]
    rows = map(_row, covertable.make(factors, presets=kept, constraints=list(map(_forbid, FORBIDDEN))))
    ROWS.write_text("".join(sorted(f"{row}\n" for row in rows)))
