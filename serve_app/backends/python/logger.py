"""The server's log, as Python models see it."""

import enum
import logging

from serve_app.backends.python import arguments
from serve_app.core.log import logger


class Logger:
    class LogLevel(enum.IntEnum):
        INFO = logging.INFO
        WARNING = logging.WARNING
        ERROR = logging.ERROR
        VERBOSE = logging.DEBUG

    INFO = LogLevel.INFO
    WARNING = LogLevel.WARNING
    ERROR = LogLevel.ERROR
    VERBOSE = LogLevel.VERBOSE

    @staticmethod
    def log(message: str | bytes, level: LogLevel = LogLevel.INFO) -> None:
        logger.log(
            arguments.integer("level", level, 0, 8), "%s", arguments.text("message", message)
        )

    @staticmethod
    def log_info(message: str | bytes) -> None:
        Logger.log(message, Logger.INFO)

    @staticmethod
    def log_warn(message: str | bytes) -> None:
        Logger.log(message, Logger.WARNING)

    @staticmethod
    def log_error(message: str | bytes) -> None:
        Logger.log(message, Logger.ERROR)

    @staticmethod
    def log_verbose(message: str | bytes) -> None:
        Logger.log(message, Logger.VERBOSE)
