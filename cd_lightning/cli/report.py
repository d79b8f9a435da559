"""`cd-lightning report`: figures, tables and a page from folders of runs."""

from pathlib import Path

from jsonargparse import ArgumentParser

from cd_lightning.cli.arguments import parser_for
from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import counted, shown
from cd_lightning.runs import terminal


def run(args: list[str]) -> None:
    asked = _parser().parse_args(args)
    # Slow to import, so the arguments are checked first.
    from cd_lightning.report.assembly import PAGE, make_report, report_files, write_report
    from cd_lightning.report.collecting import collect
    from cd_lightning.report.overview import Entry
    from cd_lightning.report.study import tally

    study = collect(asked.runs)
    output = Path(asked.output).expanduser()
    by_folder = {run.path.parent.resolve(): run for run in study.runs if run.result}
    wanted = [Path(each).expanduser().resolve() for each in asked.project]
    if unknown := [each for each in wanted if each not in by_folder]:
        raise InputError(f"--project takes the folder of a run in the report, not {unknown[0]}.")
    report = make_report(study, [by_folder[each] for each in wanted])
    files = report_files(report)
    write_report(output, files)
    entries = [Entry(run, name) for name, runs in study.rows.items() for run in runs]
    if entries:
        _show("Concept depth (95% interval)", [f"- {entry.line}" for entry in entries])
    for section in report.sections:
        source = section.source
        _show(f"{section.kind}: {source.title}", [section.sentence, source.caveats_in_words])
    sources = ", ".join(tally(study.results))
    made = f"{counted(len(files), 'file')} from {sources}"
    terminal.show([*report.notes, f"Wrote {made}. Open {output / PAGE}"])


def _show(title: str, lines: list[str]) -> None:
    heading, *printable = (shown(line, len(line)) for line in (title, *lines) if line)
    terminal.show([heading, *terminal.wrapped(printable), ""])


def _parser() -> ArgumentParser:
    parser = parser_for("report")
    parser.add_argument(
        "runs",
        nargs="*",
        default=["lightning_logs"],
        metavar="FOLDER",
        help="folders to search for results; by default lightning_logs",
    )
    parser.add_argument("--output", default="report", help="the report's folder; by default report")
    parser.add_argument(
        "--project",
        action="append",
        default=[],
        metavar="RUN",
        help="a run whose hidden states figure1 shows in two dimensions; can be repeated; by "
        "default the run with the highest score",
    )
    return parser
