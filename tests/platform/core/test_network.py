"""The selection of a server's port."""

import socket

import pytest

from insonify.core.network import FREE_PORTS, find_free_port
from insonify_sims.problem import InputError


def test_selected_port_is_not_ephemeral_and_a_bound_one_is_refused():
    port = find_free_port("127.0.0.1", 0)
    assert port in FREE_PORTS
    with socket.create_server(("127.0.0.1", port)), pytest.raises(InputError, match="not free"):
        find_free_port("127.0.0.1", port)
