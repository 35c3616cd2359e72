import pytest

from seqbayes.tables import ReadOptions, read_table


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    """Save text or bytes as data.csv and read it."""
    path = tmp_path_factory.mktemp("tables") / "data.csv"

    def read(content, needed=("t", "y"), optional=(), **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, needed, ReadOptions(**options), optional=optional)

    return read
