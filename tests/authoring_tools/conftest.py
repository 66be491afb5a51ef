import re

import pytest
from click.testing import CliRunner

from opserve.cli import main


class Checked:
    """What `opserve check` printed."""

    def __init__(self, result):
        self.status, self.output = result.exit_code, result.output
        table, *paragraphs = result.stdout.split("\n\n")
        header, *rows = map(str.split, table.splitlines() or [""])
        self.rows = {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}
        self.remarks = dict(text.partition("\n")[::2] for text in paragraphs)

    def failures(self, operator):
        return {check: cell for check, cell in self.rows[operator].items() if cell.isupper()}

    def assert_says(self, operator, pattern):
        assert re.search(pattern, self.remarks[operator], re.DOTALL), self.remarks[operator]


@pytest.fixture(scope="session")
def run():
    def run_(*arguments, env=None):
        env = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} | (env or {})
        return CliRunner().invoke(main, [*map(str, arguments)], env=env, catch_exceptions=False)

    return run_


@pytest.fixture(scope="session")
def check(run):
    return lambda *arguments, env=None: Checked(run("check", *arguments, env=env))
