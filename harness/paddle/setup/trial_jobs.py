"""The jobs with which ``multigpu doctor`` tries an install. Importable without Paddle."""

import importlib
import os

from harness.rank import Rank


def matmul(rank: Rank) -> list[float]:
    """A build that lacks kernels for its card, or cannot load cuBLAS, imports well and fails here."""
    import paddle

    square = paddle.to_tensor([[1.0, 2.0], [3.0, 4.0]])
    return list((square @ square).flatten().tolist())


def all_reduce(rank: Rank) -> float:
    """The sum over all ranks of one more than their index."""
    import paddle

    paddle.distributed.init_parallel_env()
    total = paddle.to_tensor([rank.index + 1.0])
    paddle.distributed.all_reduce(total)
    return float(total.item())


def read_json(package: str, rank: Rank) -> list[str]:
    """Load two rows as the package's fine-tuning scripts do, without the network or the user's caches."""
    os.environ.update(HF_DATASETS_OFFLINE="1", HF_HUB_OFFLINE="1", HF_HOME=str(rank.scratch))
    (file := rank.scratch / "train.json").write_text('{"src": "a"}\n{"src": "b"}\n')
    # PaddleNLP's loader wraps that of `datasets`, and passes it options that only some releases take.
    load = importlib.import_module(
        "paddlenlp.datasets" if package == "paddlenlp" else "datasets"
    ).load_dataset
    loaded = load("json", data_files=str(file), cache_dir=str(rank.scratch))
    return [row["src"] for row in loaded["train"]]
