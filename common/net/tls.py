"""The TLS contexts that a server's settings ask for."""

import ssl
from typing import NoReturn

from ..config.server import ServerSettings
from ..errors import SetupError


def server_context(settings: ServerSettings) -> ssl.SSLContext | None:
    if settings.ssl_certfile is None:
        return None

    def refuse_password() -> NoReturn:  # or OpenSSL would ask at the terminal
        raise SetupError("the TLS key is encrypted; give --ssl-keyfile a key without a password")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, refuse_password)
    except OSError as error:
        raise SetupError(
            f"cannot load a PEM certificate from --ssl-certfile {settings.ssl_certfile} with its key from "
            f"--ssl-keyfile {settings.ssl_keyfile or '(the same file)'}: {error.strerror}"
        ) from None
    return context


def client_context(ssl_ca_certs: str | None) -> ssl.SSLContext | None:
    """None trusts the system's authorities."""
    if ssl_ca_certs is None:
        return None
    try:
        return ssl.create_default_context(cafile=ssl_ca_certs)
    except OSError as error:
        raise SetupError(f"cannot load --ssl-ca-certs {ssl_ca_certs}: {error.strerror}") from None
