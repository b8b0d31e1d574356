"""The libraries that Paddle and the packages on top of it import, and that never touch CUDA."""

import importlib.util
from collections.abc import Sequence

#: Packages that start CUDA when they are imported, or may.
STARTS_CUDA = frozenset(
    "paddle paddlenlp paddleformers paddlefleet torch tensorflow jax cupy cuda pycuda triton".split()  # noqa: SIM905
)

#: `datasets` itself is left out: PaddleNLP sets a variable for it, and warns if it was imported earlier.
_FOR_DATASETS = """
    aiohttp dill filelock fsspec.implementations.local huggingface_hub.hf_api huggingface_hub.hf_file_system
    huggingface_hub.repocard multiprocess.pool pandas pyarrow.dataset pyarrow.parquet requests xxhash
"""
#: `transformers` is left out too: PaddleFormers hides torch from it.
_FOR_MODELS = f"{_FOR_DATASETS} aistudio_sdk colorlog jinja2.sandbox ml_dtypes omegaconf regex tokenizers"
_IMPORTED_BY = {
    "paddle": """
        google.protobuf.descriptor_pb2 google.protobuf.internal.builder httpx numpy.testing opt_einsum
        PIL.ImageEnhance PIL.ImageOps psutil setuptools.command.build_ext setuptools.command.easy_install tqdm
        wrapt
    """,
    "paddlenlp": f"{_FOR_MODELS} fastapi jieba scipy.linalg sentencepiece seqeval.metrics sklearn.metrics",
    "paddleformers": _FOR_MODELS,
}


def packages_of(modules: Sequence[str]) -> tuple[str, ...]:
    """The installed frameworks that preloading `modules` imports. Paddle comes before any of them."""
    named = {"paddle", *(module.partition(".")[0] for module in modules)} if modules else set()
    return tuple(name for name in _IMPORTED_BY if name in named and importlib.util.find_spec(name))


def libraries_of(packages: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for package in packages for name in _IMPORTED_BY[package].split()))
