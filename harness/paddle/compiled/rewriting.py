"""Caches `to_static`'s rewriting of Python source, which is most of the time of a small PIR job.

The rewritten copies run in place of the source, so they also report which lines they stand for.
"""

import ast
import functools
import hashlib
import inspect
import linecache
import os
import sys
import types
from pathlib import Path
from typing import Any

import paddle
from paddle.jit.dy2static import convert_call_func, origin_info, program_translator, utils
from paddle.utils import gast

from harness.errors import HarnessError
from harness.paddle.compiled import line_marks
from harness.paddle.compiled.cache import Module, cached
from harness.paddle.environment import cache_folder
from harness.patching import around

_OPTIMISING = "FLAGS_optim_transformation"


def install() -> None:
    _rewriter_digest()
    around(program_translator.FunctionCache, "_convert")(_convert)
    around(convert_call_func, "convert_to_static")(_unbound)
    line_marks.install()


def _unbound(original: Any, function: Any) -> Any:
    """Paddle hands back a patched method still bound, as it counts as rewritten, and then binds it again."""
    converted = original(function)
    return converted.__func__ if inspect.ismethod(converted) else converted


def _convert(original: Any, cache: Any, function: Any) -> Any:
    function = inspect.unwrap(function)
    closure = inspect.getclosurevars(function).nonlocals if function.__closure__ else {}
    # Paddle rewrites the inner functions of a rewritten copy again. Those carry their marks already.
    marked = line_marks.TRACKER in function.__globals__
    code = _rewritten(function, tuple(closure), marked, cache._dygraph_to_static)

    namespace: dict[str, Any] = {"__name__": "rewritten"}
    exec(code, namespace)
    copy = namespace["__i_m_p_l__" if "__i_m_p_l__" in namespace else function.__code__.co_name]
    namespace.update({k: v for k, v in function.__globals__.items() if not (k[:2] == k[-2:] == "__")})
    if not marked:
        namespace[line_marks.TRACKER] = line_marks.Tracker(function.__code__)
    _explain_to_paddle(code.co_filename, namespace[line_marks.TRACKER])

    cells = zip(copy.__code__.co_freevars, copy.__closure__ or (), strict=True)
    rebound = tuple(types.CellType(closure[name]) if name in closure else cell for name, cell in cells)
    result = types.FunctionType(copy.__code__, namespace, function.__name__, copy.__defaults__, rebound)
    result.__kwdefaults__ = copy.__kwdefaults__
    return result


def _rewritten(function: Any, closure: tuple[str, ...], marked: bool, rewriter: Any) -> types.CodeType:
    """The module that Paddle makes of a function's source."""
    settings = (paddle.framework.use_pir_api(), os.environ.get(_OPTIMISING))
    # Finding where a function ends takes longer than hashing its whole file.
    origin = function.__code__.co_filename
    source = (_file_digest(origin), function.__code__.co_firstlineno)
    key = hashlib.sha256(repr((_rewriter_digest(), settings, source, closure, marked)).encode()).hexdigest()

    def build() -> Module:
        tree = ast.parse(utils.func_to_source_code(function))
        if _file_digest.__wrapped__(origin) != _file_digest(origin):
            raise HarnessError(f"{origin} changed while the job ran: run it again")
        tree = gast.ast_to_gast(tree if marked else line_marks.mark(tree))
        tree = utils.wrap_as_closure(rewriter.get_static_ast(tree), list(closure))
        text = line_marks.activate(utils._inject_import_statements() + utils.ast_to_source_code(tree))
        return text, compile(text, f"<to_static {key[:32]}>", "exec", dont_inherit=True)

    text, code = cached(cache_folder() / "to_static" / key[:32], build)
    # Paddle reads the source again to rewrite the inner functions.
    linecache.cache[code.co_filename] = (len(text), None, text.splitlines(keepends=True), code.co_filename)
    return code


@functools.cache
def _file_digest(path: str) -> str:
    linecache.checkcache(path)
    return hashlib.sha256(repr(linecache.getlines(path)).encode()).hexdigest()


@functools.cache
def _rewriter_digest() -> str:
    """Covers all that shapes a copy besides its source: Paddle's rewriter, our marks and Python."""
    digest = hashlib.sha256(sys.version.encode())
    sources = [*Path(utils.__file__).parent.rglob("*.py"), *Path(gast.__file__).parent.glob("*.py")]
    for path in [*sorted(sources), Path(__file__), Path(line_marks.__file__)]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _explain_to_paddle(path: str, tracker: line_marks.Tracker) -> None:
    """Fill the map by which Paddle's error messages show the source in place of the copy."""
    for copy_line, line, text in tracker.origins(path):
        location = origin_info.Location(tracker.path, line, 0)
        origin_info.global_origin_info_map[path, copy_line] = origin_info.OriginInfo(
            location, tracker.name, text
        )
