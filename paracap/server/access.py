"""Access control for the server and the demo: a loopback address, or an API key."""

import ipaddress
import os
import socket
from argparse import ArgumentParser, Namespace

from paracap.common.errors import UserError

KEY_VARIABLE = "PARACAP_API_KEY"


def add_access_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on; by default loopback")
    parser.add_argument(
        "--api_key",
        default=os.environ.get(KEY_VARIABLE),
        help=f"needed for any other host; or set {KEY_VARIABLE}",
    )


def check_access(args: Namespace) -> None:
    if not (is_loopback(args.host) or (args.api_key or "").strip()):
        raise UserError(
            f"Others can reach '{args.host}', so it needs a key. Set {KEY_VARIABLE}, or give --api_key."
        )


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def open_listening_socket(host: str, port: int) -> socket.socket:
    """Bind `host` and `port`. Call it before loading a model, to fail early."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise UserError(f"Cannot listen on port {port} of {host}: {reason}. Give another --port.") from None
