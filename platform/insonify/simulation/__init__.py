"""Loading problems and running their solvers."""
