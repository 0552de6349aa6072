"""Configuration, workspace, processes and other services that every layer uses."""
