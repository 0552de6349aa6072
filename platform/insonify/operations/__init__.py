"""Job status, cluster health checks and the demo."""
