import os
import signal

import pytest

from opserve_client import Client
from support.servers import eventually

LIBRARY = """
from opserve import op
from factors import FACTOR

@op("x[] -> y[]")
def scale(x):
    return x * FACTOR + {offset}
"""


def test_edits_are_picked_up_and_a_broken_one_changes_nothing(start_server, tmp_path):
    library, sibling = tmp_path / "scaling.py", tmp_path / "factors.py"
    library.write_text(LIBRARY.format(offset=0))
    sibling.write_text("FACTOR = 2")
    server = start_server("--reload", "--library", library)
    with Client(server.url) as client:
        scale, instance = client.op("scale"), client.op("scale").create([()])
        library.write_text(LIBRARY.format(offset=1))
        eventually(lambda: scale.forward([1])[0] == 3)
        sibling.write_text("FACTOR = 10")
        eventually(lambda: scale.forward([1])[0] == 11)

        library.write_text("import os; os.abort()")
        eventually(lambda: "keeping the old 'scaling': scaling.py failed to load" in server.log)
        assert (scale.forward([1])[0], instance.forward([1])[0]) == (11, 2)
        library.write_text(LIBRARY.format(offset=5))
        eventually(lambda: scale.forward([1])[0] == 15)

        (tmp_path / "extra.py").write_text("raise ValueError('not yet')")
        library.write_text("import extra" + LIBRARY.format(offset=60))
        eventually(lambda: "not yet" in server.log)
        (tmp_path / "extra.py").write_text("")
        eventually(lambda: scale.forward([1])[0] == 70)
        eventually(lambda: server.log.count("loaded 'scaling'") == 5)


@pytest.mark.one_machine  # a cluster's replacement is sent the sibling as it was
def test_a_worker_that_was_replaced_beside_a_broken_sibling_recovers(start_server, tmp_path):
    library, sibling = tmp_path / "scaling.py", tmp_path / "factors.py"
    library.write_text(LIBRARY.format(offset=0))
    sibling.write_text("FACTOR = 10")
    server = start_server("--library", library, "--reload")
    sibling.write_text("broken")
    os.kill(server.workers()[0]["pid"], signal.SIGKILL)
    eventually(lambda: server.workers()[0]["failures"])
    sibling.write_text("FACTOR = 10")
    eventually(lambda: not server.workers()[0]["failures"])
    with Client(server.url) as client:
        assert client.op("scale").forward([1])[0] == 10
