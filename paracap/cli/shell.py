"""Argument parsing, logging and exit codes for every entry point."""

import logging
import os
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tqdm.contrib.logging import logging_redirect_tqdm

from paracap.common.errors import Stopped, UserError, format_suggestion


def parse_arguments(parser: ArgumentParser, argv: Sequence[str] | None) -> Namespace:
    """Like `parse_args`, but the error for an unknown option suggests the closest known one."""
    parse = parser.parse_known_args if "--" in (argv or ()) else parser.parse_known_intermixed_args
    args, unknown = parse(argv)
    if unknown:
        word = next((word for word in unknown if word.startswith("--")), unknown[0]).split("=")[0]
        options = re.findall(r"--\w+", parser.format_usage())
        raise UserError(f"Unknown argument '{word}'.{format_suggestion(word, options)}")
    return args


@contextmanager
def report_to_terminal() -> Iterator[None]:
    """Log to stderr, and convert `UserError`, `OSError` and signals into a message and an exit code."""
    # Makes torch request huge pages. Page faults otherwise take up to a quarter of training on a CPU.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    logger, handler = logging.getLogger("paracap"), logging.StreamHandler()
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    logger.handlers, logger.propagate = [handler], False
    try:
        with logging_redirect_tqdm([logger]):
            yield
    except Stopped as stop:
        logger.warning(stop)
        raise SystemExit(stop.exit_code) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except BrokenPipeError:  # The reader of stdout, such as `head`, has exited.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    except (UserError, OSError) as error:  # The message of an OSError names its path.
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    finally:
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.NOTSET)
