"""The names that make code parallel: collectives, fleet, meshes, ranks and parallel settings.

A name is read as its words, so ``RowParallelLinear`` and ``row_parallel_linear`` are the same.
"""

import re
from collections.abc import Iterable
from functools import cache


def _any_of(*patterns: str) -> re.Pattern[str]:
    """Matches whole words in the output of `_words`."""
    return re.compile(f"_(?:{'|'.join(patterns)})_")


def _alone(pattern: str) -> str:
    """For words that count only as a whole name."""
    return f"(?<=^_)(?:{pattern})(?=_$)"


_COLLECTIVE = _any_of(
    "all_?(reduce|gather|to_?all)[a-z]*",
    "reduce_?scatter|isend|irecv|send_recv|p2p|barrier|reshard",
    "broadcast(?!_(to|shapes?|tensors|arrays)_)",
    "dist(ributed)?_(communication_)?(stream_)?(reduce|gather|scatter|send|recv)",
)
_PARALLEL = _any_of(
    _COLLECTIVE.pattern[1:-1],
    "fleet|hcg|distributed|nccl|(reduce|gather|scatter)_op|(process|new)_group|comm|ring_id",
    "mesh|meshes|placements|dtensor|dist_(attrs?|config|tensor|loader)|is_dist",
    "world_(size|process)|nranks|replicas?|num_stages|trainers?_(id|num)",
    "parallel(ize|ized)?|(model|tensor|data)_parallelism|sharding|shard(s|ed)?",
    "gather_output|split_axis|no_sync",
    "[a-z]+_pipe|pipeline_(layer|stage|step|model|pretrained|inputs)|stage_id|(first|last)_stage",
    "(sp|cp|ep|sep)_(degree|size|group)|deep_?ep|cross_device",
    "ranks?|rank[0-9]|tp|mp|pp|vpp|dp",
    _alone("sp|cp|ep|world"),
)
#: Phrases in which those words mean something else. They are taken out of a name before it is read.
_OTHER_MEANING = _any_of(
    "(lora|vera|lokr|low|full|svd|dt|step|bpe|mergeable|merge|token|matrix|operand|tensor|reciprocal)_ranks?",
    "mp_net|pp_(mini_lm|ocr[a-z0-9]*|structure)",
    "parallel_(attn|residual|corpus|sentences)",
    "shard(s|ed)?_(files?|file_?names?|size|checkpoint|index|metadata|format|merge)|checkpoint_shard",
    "(paddle|numpy|torch)_(rank|broadcast)|(threading|multiprocessing|joblib|subprocess)(_[a-z0-9]+)*",
)
#: Short names with a second meaning, and the words nearby that show it: LoRA, tokenizers and metrics.
_AMBIGUOUS = (
    (_any_of("ranks?"), _any_of("lora|vera|lokr|svd|low_rank|bpe|tokenizer|tokenize|ranking|mrr")),
    (_any_of("tp"), _any_of("recall|f1|tn|metrics?", _alone("precision"))),
    (_any_of("sp"), _any_of("tokenizer|tokenize|sentencepiece")),
    (_any_of("cp"), _any_of("ord|chr|chars?|unicodedata|tokenizer|tokenize")),
    (_any_of("ep"), _any_of("epochs?|entry_points")),
    (_any_of("dp"), _any_of("tokenizer|tokenize|lcs|edit_distance|levenshtein|viterbi")),
)
_LAYOUT_WORDS = {
    "tp": _any_of("(tensor|model|column|row|vocab)_parallel|tp|mp"),
    "sp": _any_of("seq(uence)?_parallel|sp"),
    "pp": _any_of("pipe(line)?_parallel|pp|pipe"),
    "sharding": _any_of("sharding"),
    "ep": _any_of("expert_parallel|ep"),
    "sep": _any_of("(sep|segment)_parallel"),
    "cp": _any_of("context_parallel"),
}
_MIXED_CASE = re.compile("LoRA|VeRA|LoKr")
_WORLD_SIZE = _any_of("world_size|nranks")
_ACCELERATORS = {
    "gpu": _any_of("gpu|cuda"),
    "other": _any_of("xpu|npu|mlu|gcu|hpu|ipu|dcu|sdaa|rocm|ascend|metax|iluvatar|custom_device"),
}


@cache
def _words(name: str) -> str:
    words = re.findall(
        r"[A-Z]+[0-9]*(?![a-z])|[A-Z]?[a-z0-9]+", _MIXED_CASE.sub(lambda m: m[0].title(), name)
    )
    return f"_{'_'.join(words).lower()}_"


@cache
def _parallel_words(name: str) -> str:
    """The words of a parallel name, without those that mean something else. Empty for any other name."""
    words = _OTHER_MEANING.sub("_", _words(name))
    return words if _PARALLEL.search(words) else ""


def parallel_name(names: Iterable[str], nearby: Iterable[str] = ()) -> str | None:
    """The first of `names` that is parallel. The names `nearby` decide what a bare ``rank`` means."""
    for name in filter(_parallel_words, names):
        signs = [sign for short, sign in _AMBIGUOUS if short.fullmatch(_parallel_words(name))]
        if not any(sign.search(_words(other)) for sign in signs for other in nearby):
            return name
    return None


def is_collective(name: str) -> bool:
    return bool(_COLLECTIVE.search(_parallel_words(name)))


def is_world_size(name: str) -> bool:
    return bool(_WORLD_SIZE.search(_words(name)))


def layout_words(names: Iterable[str]) -> frozenset[str]:
    """The words of a layout, such as ``tp``, that these names are about."""
    texts = [_words(name) for name in names if _parallel_words(name)]
    return frozenset(word for word, pattern in _LAYOUT_WORDS.items() if any(map(pattern.search, texts)))


def accelerator(name: str) -> str | None:
    """``gpu``, ``other``, or None if the name is of no accelerator."""
    return next((kind for kind, pattern in _ACCELERATORS.items() if pattern.search(_words(name))), None)
