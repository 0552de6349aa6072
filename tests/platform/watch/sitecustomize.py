"""Loaded by every Python process of a monitored command: log and block outgoing requests."""

import os
import socket
import sys
from pathlib import Path

LOCAL_HOSTS = {None, "", "localhost", "127.0.0.1", "::1", "::ffff:127.0.0.1", socket.gethostname()}
AUDIT_LOG = Path(os.environ["AUDIT_LOG_DIRECTORY"]) / f"{os.getpid()}.txt"


def block_remote_hosts(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in LOCAL_HOSTS:
        with AUDIT_LOG.open("a") as file:
            print(event, host, sys.argv, file=file)
        raise PermissionError(f"{host} is outside this machine")


AUDIT_LOG.touch()
sys.addaudithook(block_remote_hosts)
