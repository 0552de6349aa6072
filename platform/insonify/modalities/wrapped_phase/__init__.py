"""Phase images that are known only modulo 2 pi, and the complex B-scans that they come from."""
