"""The stored format, and ``multigpu compare`` on whole, damaged and foreign traces."""

import json
import shutil
import sys
import tracemalloc

import numpy as np
import pytest
import safetensors
import safetensors.numpy

from harness import HarnessError, Probe
from harness.cli import main
from harness.compare.calibration import calibrate, write_calibration
from harness.compare.judge import judge
from harness.rank import recording
from harness.trace.assembly import read_tensor
from harness.trace.reader import read_trace
from tests.compare.jobs import faulty, record, tp_slice, training, values

DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64"


def test_the_safetensors_library_reads_what_was_recorded(tmp_path):
    tensors = {dtype: np.arange(3).astype(dtype) for dtype in DTYPES.split()}
    tensors |= {
        "scalar": np.float32(2),
        "empty": values(0, 3),
        "梯度": values(3, 5).T,
        "big": values(3, dtype=">f4"),
    }

    def job(rank):
        for name, tensor in tensors.items():
            rank.record(name, tensor, step=4)
        rank.record("rows", values(2), index=[1, 0])

    trace = record(tmp_path, job)
    loaded = safetensors.numpy.load_file(tmp_path / "rank0.safetensors")
    assert loaded["0/rows/index0"].tolist() == [1, 0]
    for name, tensor in tensors.items():
        for read in (loaded[f"4/{name}"], read_tensor(trace, (name, 4))):
            assert (read.dtype.name, read.tolist()) == (tensor.dtype.name, tensor.tolist())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rank0.json", "rank0.safetensors"]


def test_bfloat16_keeps_its_bits(tmp_path):
    class Tensor:
        """As Paddle hands it over."""

        dtype = "paddle.bfloat16"

        def numpy(self):
            return np.array([0x3FC0, 0xC000], "uint16")

    trace = record(tmp_path, lambda rank: rank.record("w", Tensor()))
    assert read_tensor(trace, ("w", 0)).tolist() == [1.5, -2.0]
    [(_, entry)] = safetensors.deserialize((tmp_path / "rank0.safetensors").read_bytes())
    assert entry["dtype"] == "BF16"


def test_a_rank_that_does_not_finish_leaves_no_trace_not_even_an_earlier_one(tmp_path):
    record(tmp_path, training)
    with pytest.raises(SystemExit):
        record(tmp_path, lambda rank: [training(rank), sys.exit(0)])
    with pytest.raises(HarnessError, match="no rank finished"):
        read_trace(tmp_path)


def test_the_scratch_folder_ends_with_the_recording(tmp_path):
    with recording(tmp_path) as rank:
        (rank.scratch / "checkpoint").touch()
    assert rank.folder == tmp_path
    assert not rank.scratch.exists()


def test_a_large_tensor_is_never_held_whole(tmp_path):
    whole = np.ones((4096, 4096), "float32")

    def job(rank):
        rank.record("w", tp_slice(rank, whole), split={"tp": 0})

    tracemalloc.start()
    try:
        assert judge(record(tmp_path / "a", job), record(tmp_path / "b", job, "tp2")).passed
        assert tracemalloc.get_traced_memory()[1] < whole.nbytes
    finally:
        tracemalloc.stop()
        shutil.rmtree(tmp_path)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """``multigpu compare single other``, where both traces are right to begin with."""
    monkeypatch.chdir(tmp_path)
    record(tmp_path / "single", training)
    record(tmp_path / "other", training, "tp2")

    def run(*options, traces=("single", "other")):
        try:
            status = main(["compare", *traces, *options])
        except SystemExit as refusal:
            status = refusal.code
        return status, "".join(capsys.readouterr())

    return run


def test_compare_exits_0_or_1_and_writes_the_verdict(command, tmp_path):
    status, output = command("--json", "out/verdict.json")
    assert (status, "tp2 matches a single card: 27 tensors" in output) == (0, True)
    assert json.loads((tmp_path / "out/verdict.json").read_text())["passed"] is True

    record(tmp_path / "other", faulty("grad norm", lambda _, g: g * np.float32(1.001)), "tp2")
    status, output = command("--json", "out/verdict.json")
    assert (status, "first:  grad norm" in output) == (1, True)
    assert json.loads((tmp_path / "out/verdict.json").read_text())["passed"] is False
    assert command("--tolerance", "grad n*=2e-3")[0] == 0
    assert command("--tolerance", "grad n*=0,0.1")[0] == 0

    assert command("--json", "out/verdict.json", traces=("single", "nowhere"))[0] == 2
    assert not (tmp_path / "out/verdict.json").exists()


def test_either_trace_may_be_parallel(command, tmp_path):
    record(tmp_path / "third", training, "dp2-tp3")
    assert command(traces=("other", "single"))[0] == 0
    assert command(traces=("third", "other"))[0] == 0
    record(tmp_path / "uneven", faulty("grad norm", lambda rank, g: g + rank.index), "dp2")
    status, output = command(traces=("uneven", "single"))
    assert (status, "the baseline's own copies disagree" in output) == (1, True)


def test_compare_uses_the_calibration_that_the_baseline_carries(command, tmp_path):
    baseline = read_trace(tmp_path / "single")
    nudged = record(tmp_path / "nudged", faulty("grad norm", lambda _, g: g * 2), "dp2", probe=Probe(1))
    write_calibration(baseline, calibrate(baseline, [nudged]))
    status, output = command()
    assert (status, "grad norm is too noisy to judge" in output) == (2, True)


def edit(old, new):
    return lambda data: data.replace(old, new, 1)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("rank1.safetensors", lambda data: data[:-1], "rank1.safetensors is cut short"),
        ("rank1.safetensors", lambda data: b"", "rank1.safetensors is cut short"),
        ("rank1.safetensors", lambda data: data + b"\0", "rank1.safetensors is from another job"),
        ("rank1.safetensors", lambda data: data[:-1] + b"\7", "rank1.safetensors is damaged: its checksum"),
        ("rank1.safetensors", None, "rank1.safetensors is missing"),
        ("rank1.json", None, "rank 1 did not finish, or the files were not copied here"),
        ("rank1.json", lambda data: data[:100], "rank1.json is cut short or is not JSON"),
        ("rank1.json", lambda data: b"\x80\x04\x95pickle", "rank1.json is cut short or is not JSON"),
        ("rank1.json", lambda data: b'{"loss": 1}', "is not a multigpu-trace file: something else wrote it"),
        (
            "rank1.json",
            edit(b'"version": 1', b'"version": 2'),
            "has format version 2, and this release reads",
        ),
        ("rank1.json", edit(b'"rank": 1', b'"rank": 0'), "was written by rank 0"),
        ("rank1.json", edit(b'"run": ""', b'"run": "x"'), "mixes the files of different jobs"),
        ("rank1.json", edit(b'"tp": 1', b'"tp": 0'), "ranks 0 and 1 of tp2 both sit at"),
        ("rank1.json", edit(b'"step": 0', b'"step": "0"'), "is damaged: Expected `int`, got `str`"),
        ("rank1.json", edit(b'"int64"', b'"object"'), "is damaged: Invalid enum value 'object'"),
        ("rank1.json", edit(b'"split": {"tp"', b'"split": {"xp"'), "is damaged: Invalid enum value 'xp'"),
        ("rank1.json", edit(b'"offset": 0', b'"offset": 99999'), "the entry of 'input ids' does not fit"),
        ("rank0.json", edit(b'"tp2"', b'"tp0"'), "rank0.json is damaged: bad layout 'tp0'"),
    ],
)
def test_a_damaged_or_foreign_trace_gets_exit_2_and_the_cause(command, tmp_path, file, change, message):
    path = tmp_path / "other" / file
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    status, output = command()
    assert (status, len(output.splitlines())) == (2, 1)
    assert message in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["single", "."], "it holds no rank0.json"),
        (["single", "other/rank0.json"], "is not a folder"),
        (["single", "./single/"], "a trace always matches itself"),
        (["single", "empty"], "nothing was recorded"),
        (["single", "other", "--tolerance", "grad"], "is not PATTERN=RTOL"),
        (["single", "other", "--tolerance", "*=inf"], "a tolerance is a finite number"),
        (["single", "other", "--tolerance", "typo=1e-3"], "matches no recorded name"),
    ],
)
def test_what_cannot_be_judged_gets_exit_2(command, tmp_path, arguments, message):
    record(tmp_path / "empty", lambda rank: None)
    status, output = command(traces=arguments)
    assert status == 2
    assert message in output


def test_a_large_trace_is_whole_although_its_values_are_never_moved(tmp_path):
    large = np.arange(5 << 20, dtype=np.int32)
    with recording(tmp_path) as rank:
        rank.record("first", [1.5, 2.5])
        rank.record("large", large)
    assert read_tensor(read_trace(tmp_path, verify=True), ("first", 0)).tolist() == [1.5, 2.5]
    assert np.array_equal(safetensors.numpy.load_file(tmp_path / "rank0.safetensors")["0/large"], large)
