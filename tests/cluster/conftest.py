import pytest

from lab import Lab


@pytest.fixture(scope="session")
def session_lab():
    with Lab() as lab:
        lab.start_servers()
        yield lab


@pytest.fixture
def lab(session_lab):
    """The servers and a head with no cores. Hosts that a test adds are powered off after it."""
    initial_host_count = len(session_lab.hosts)
    session_lab.wait_for_cores(0)
    yield session_lab
    for host in session_lab.hosts[initial_host_count:]:
        host.power_off()
