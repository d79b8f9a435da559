import ast

import pytest

from tests.conftest import ROOT

FOLDERS = ["base", "data", "llm", "probes", "analysis", "anchoring", "reporting", "pipeline"]


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_neither_lightning_nor_the_files_above_it(folder):
    imported = set()
    for path in (ROOT / "cd_lightning" / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    parts = [name.split(".") for name in imported - {"cd_lightning.__version__"}]
    assert parts
    assert not [each for each in parts if each[0] == "lightning"]
    assert not [each for each in parts if each[0] == "cd_lightning" and each[1] not in FOLDERS]
