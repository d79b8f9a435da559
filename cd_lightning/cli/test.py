"""`cd-lightning test`: scores a run's probes, on its own test rows or on another dataset."""

from cd_lightning.cli.lightning_cli import ConceptDepthCLI, worded_errors
from cd_lightning.runs.files import RESULTS


@worded_errors()
def run(args: list[str]) -> None:
    cli = ConceptDepthCLI("test", args)
    probes = cli.trained_probes()
    with cli.new_folder(kept_if=RESULTS):
        cli.trainer.test(probes, datamodule=cli.datamodule, verbose=False)
