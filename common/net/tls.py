"""Builds the TLS contexts for HTTP servers and clients from the `--ssl-*` flags."""

import ssl
from typing import NoReturn

from ..config.server import ServerSettings
from ..errors import SetupError


def server_context(settings: ServerSettings) -> ssl.SSLContext | None:
    """Returns the context for serving HTTPS, or None if no certificate is set."""
    if settings.ssl_certfile is None:
        return None

    def refuse_password() -> NoReturn:  # otherwise OpenSSL would prompt on the terminal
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
    """Returns a context that trusts these CA certificates, or None to use the system's."""
    if ssl_ca_certs is None:
        return None
    try:
        return ssl.create_default_context(cafile=ssl_ca_certs)
    except OSError as error:
        raise SetupError(f"cannot load --ssl-ca-certs {ssl_ca_certs}: {error.strerror}") from None
