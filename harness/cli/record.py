"""``multigpu record``: run a job or a training script, and write its trace."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from harness.cli import command_parser
from harness.errors import HarnessError, JobError
from harness.layout import Layout
from harness.upstream import as_workarounds

if TYPE_CHECKING:
    from harness.paddle.setup.cluster import ExternalRank
    from harness.parity.runner import Job
    from harness.parity.standalone import Standalone

_EXAMPLE = """multigpu record --output traces/single run_pretrain.py config.json
multigpu record --output traces/tp2 --layout tp2-sp run_pretrain.py config.json
multigpu record --output traces/b23 --workarounds B23 --baseline-for dp2 run_finetune.py config.json
multigpu record --output traces/mine --layout dp2 jobs.py:train
python -m paddle.distributed.launch --nnodes 2 ... multigpu record --layout dp2-tp8 ..."""


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    layout = Layout.parse(options.layout)
    job = _standalone(options, layout)

    from harness.paddle.setup.cluster import launched_rank

    if member := launched_rank():
        _record_this_rank(options, layout, job, member)
    else:
        _record_all_ranks(options, layout, job)
    return 0


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = command_parser("record", _EXAMPLE)
    add = parser.add_argument
    add("--output", "-o", type=Path, required=True, metavar="DIR", help="a new folder for the trace")
    add("--layout", default="single", help="such as dp2-tp2-sp (default: single)")
    add("--device", choices=["auto", "gpu", "cpu"], default="auto", help="auto follows the installed Paddle")
    add("--seed", type=int, default=0, metavar="N", help="for the weights; the same in traces to be compared")
    add("--timeout", type=float, default=1800, metavar="SECONDS", help="for one run (default: 1800)")
    add("--steps", type=int, metavar="N", help="how many updates a script makes (default: 2)")
    add("--batch-size", type=int, metavar="N", help="a script's global micro-batch (default: its own)")
    add("--workarounds", default="", metavar="BUGS", help="get past these upstream bugs, such as B23,B36")
    add("--baseline-for", metavar="LAYOUT", help="what one card will be compared with; B21 and B23 need it")
    add("--source", action="append", default=[], metavar="PACKAGE", help="measure its coverage in each rank")
    add("job", help="a Trainer script, or FILE.py:FUNCTION or MODULE:FUNCTION for a job that takes a rank")
    add("flags", nargs=argparse.REMAINDER, help="the script's own flags or JSON config")
    options = parser.parse_args(arguments)
    if options.seed < 0:
        parser.error("--seed is 0 or more")
    options.workarounds = as_workarounds(options.workarounds)
    return options


def _standalone(options: argparse.Namespace, layout: Layout) -> Standalone:
    from harness.parity.known_bugs import with_workarounds
    from harness.parity.standalone import Standalone

    if options.baseline_for and layout.world_size > 1:
        raise HarnessError(f"--baseline-for is for a single card, and --layout is {layout}")
    if (
        layout.world_size == 1
        and not options.baseline_for
        and (bugs := {"B21", "B23"} & {*options.workarounds})
    ):
        raise HarnessError(f"the workaround for {min(bugs)} imitates a layout: name it with --baseline-for")
    under_test = Layout.parse(options.baseline_for or layout)
    return Standalone(with_workarounds(_job(options), options.workarounds, under_test), tuple(options.source))


def _job(options: argparse.Namespace) -> Job:
    from harness.parity.standalone import Named
    from harness.script import Script

    given = {name: vars(options)[name] for name in ("steps", "batch_size") if vars(options)[name] is not None}
    if ":" not in options.job or Path(options.job).is_file():
        return Script(options.job, *options.flags, **given)
    if given or options.flags:
        raise HarnessError(f"{options.job} is a function: --steps, --batch-size and flags are for a script")
    return Named(options.job)


def _record_all_ranks(options: argparse.Namespace, layout: Layout, job: Standalone) -> None:
    from harness.parity import Case, Runner
    from harness.parity.known_bugs import name_crash
    from harness.parity.standalone import record
    from harness.report.progress import progress

    output: Path = options.output.absolute()
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise HarnessError(f"{options.output} is in use: name a new folder, or delete that one")
    output.parent.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=f"{output.name}.unfinished-", dir=output.parent))
    # Coverage starts inside the job, so what it is to see imported must not be imported before.
    settings = {"device": options.device, "timeout": options.timeout, "preload": () if job.sources else None}
    keep_logs = False
    try:
        with closing(Runner(work, seed=options.seed, **settings)) as runner:
            case = Case(runner, output.name)
            with progress(2, str(options.job), lambda: "recording", in_place=sys.stderr.isatty()):
                trace = record(case, job, layout)
        trace.folder.replace(output)
    except JobError as error:
        name_crash(error, layout, options.workarounds, '--workarounds "{}"')
        keep_logs = True
        raise
    finally:
        if not keep_logs:
            shutil.rmtree(work)
    print(f"{options.output}: {len(trace.pieces)} tensors of {layout} on {runner.device}")


def _survey_on_one_card(options: argparse.Namespace, job: Standalone) -> frozenset[str]:
    """Launched ranks run once, so each finds the job's random weights in processes of its own."""
    from harness.parity import Case, Runner
    from harness.parity.survey import find_random_weights

    settings = {"device": options.device, "timeout": options.timeout}
    with (
        tempfile.TemporaryDirectory() as work,
        closing(Runner(Path(work), seed=options.seed, **settings)) as runner,
    ):
        return find_random_weights(Case(runner, "survey"), job.job, None)


def _record_this_rank(
    options: argparse.Namespace, layout: Layout, job: Standalone, member: ExternalRank
) -> None:
    from harness.paddle.environment import choose_device
    from harness.paddle.setup.cluster import external_rank
    from harness.rank import Probe, recording
    from harness.trace.reader import manifest_path

    if len(member.endpoints) != layout.world_size:
        raise HarnessError(
            f"{layout} needs {layout.world_size} ranks, and {len(member.endpoints)} were launched: "
            "mend --layout, --nnodes or --nproc_per_node"
        )
    output, device = options.output.absolute(), choose_device(options.device)
    if manifest_path(output, member.index).exists():
        raise HarnessError(f"{options.output} holds a trace: name a new folder, or delete that one")
    # The launcher draws new ports for each job.
    run = f"{os.environ.get('PADDLE_MASTER')} {member.endpoints[0][1]}"
    probe = Probe(random_weights=_survey_on_one_card(options, job))
    with (
        external_rank(member, device),
        recording(
            output, member.index, layout, device=device, seed=options.seed, probe=probe, run=run
        ) as rank,
    ):
        job(rank)
    print(f"{options.output}: rank {member.index} of {layout} on {device} is recorded")
