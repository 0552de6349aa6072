import signal
from pathlib import Path

import pytest

# A shell's background job ignores SIGINT, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep each file in one process, and together all files that share the `dataset` fixture."""
    sharing_files = {item.path for item in items if "dataset" in item.fixturenames}
    for item in items:
        directory = item.path.relative_to(Path(__file__).parent).parts[0]
        # These share no costly fixture, and alone they even out the processes' loads.
        if directory in ("training", "sims") and item.get_closest_marker("slow"):
            continue
        is_shared = directory == "cluster" or (
            directory == "platform" and item.path in sharing_files
        )
        item.add_marker(pytest.mark.xdist_group(directory if is_shared else item.path.stem))
