"""The `insonify` logger. By default it writes to standard error, above any progress bar."""

import logging

from insonify.core.progress import console


class ConsoleHandler(logging.Handler):
    """Write each record through the console that draws the progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(self.format(record))


def get_logger(module_name: str) -> logging.Logger:
    """Return a module's logger, with the package's default handler installed."""
    return logging.getLogger(module_name)


def _configure_package_logger() -> None:
    package_logger = logging.getLogger("insonify")
    if package_logger.level == logging.NOTSET:
        package_logger.setLevel(logging.INFO)
    if not package_logger.handlers:
        package_logger.addHandler(ConsoleHandler())
        # Otherwise a handler on the root logger would print each record again.
        package_logger.propagate = False


_configure_package_logger()
