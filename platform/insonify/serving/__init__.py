"""The HTTP service. Only `deployment` depends on Ray Serve."""

from insonify.serving.api import application

__all__ = ["application"]
