"""`cd-lightning anchor`: ranks datasets by how well an LLM answers their questions."""

from cd_lightning.cli.importing import quick_imports

SUMMARY = "Ask an LLM each row's question, and score its answers."


def run(args: list[str]) -> None:
    with quick_imports():
        from cd_lightning.cli import interviews

    interviews.run(args)
