from tests.report.fixtures import browser, opened, without_figures  # noqa: F401
