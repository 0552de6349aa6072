"""Importing an object from a user's file, and bundling it for other processes."""

import pickle
import shutil
from dataclasses import replace

import pytest

from insonify import InputError
from insonify.simulation.user_code import create_bundle, import_object, parse_reference

MAIN_SOURCE = """\
from pathlib import Path
from scaling import scale_value

def encoder(value):
    return scale_value(value) + int(Path("offset.txt").read_text())
"""


@pytest.fixture
def main_path(tmp_path):
    directory = tmp_path / "code"
    directory.mkdir()
    (directory / "scaling.py").write_text("def scale_value(value):\n    return 6 // value\n")
    (directory / "offset.txt").write_text("10")
    (directory / "unrelated.py").touch()
    (directory / "net.py").write_text(MAIN_SOURCE)
    return directory / "net.py"


def bundle_file(path):
    return create_bundle(import_object(parse_reference(path, "encoder")), ["*.txt"])


def test_bundle_loads_without_original_files(main_path):
    bundle = bundle_file(main_path)
    assert set(bundle.files) == {"net.py", "scaling.py", "offset.txt"}
    shutil.rmtree(main_path.parent)
    # A new id bypasses this process's cache, as a worker's empty cache would.
    worker_bundle = replace(pickle.loads(pickle.dumps(bundle)), id=str(main_path))
    assert worker_bundle.load().call(2) == 13
    with pytest.raises(InputError, match=r"encoder\(\) failed at scaling.py, line 2.*ZeroDivision"):
        worker_bundle.load().call(0)


def test_digest_ignores_comments_and_main_file_name(main_path):
    digest = bundle_file(main_path).digest
    renamed_path = main_path.with_name("renamed.py")
    renamed_path.write_text(f"# A comment.\n{MAIN_SOURCE}")
    assert bundle_file(renamed_path).digest == digest
    main_path.with_name("offset.txt").write_text("11")
    assert bundle_file(main_path).digest != digest


def test_invalid_reference_names_parameter():
    with pytest.raises(InputError, match=r"encoder must have the form FILE.py:NAME, got net.pyc"):
        parse_reference("net.pyc", "encoder")
