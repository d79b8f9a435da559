"""`cd-lightning fit`: trains every layer's probe, or resumes a run."""

from cd_lightning.cli.lightning_cli import ConceptDepthCLI, worded_errors
from cd_lightning.runs.files import CONFIG


@worded_errors()
def run(args: list[str]) -> None:
    cli = ConceptDepthCLI("fit", args)
    with cli.new_folder(kept_if=CONFIG):
        cli.fit()
