import os

import pytest

from gateway.system import directories


@pytest.mark.parametrize("path", ["..", "../outside", "inner/../../outside"])
def test_no_path_leads_above_the_root(tmp_path, path):
    (tmp_path / "root" / "inner").mkdir(parents=True)
    (tmp_path / "outside").touch()
    root = os.open(tmp_path / "root", directories.DIRECTORY_FLAGS)
    try:
        for use in (directories.open_directory, directories.stat_beneath, directories.open_file):
            with pytest.raises(OSError, match="out of the root"):
                use(root, path)
    finally:
        os.close(root)
