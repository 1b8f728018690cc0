"""A self-signed TLS certificate for 127.0.0.1 and ::1, valid until 2120.

It is checked in, so that the tests do not need the openssl command. Its key is public and protects nothing.
"""

import shutil
from pathlib import Path


def write_certificate(folder):
    """Copies the certificate and its key into `folder`, and returns the server settings that name them."""
    files = {"ssl_certfile": "test_certificate.pem", "ssl_keyfile": "test_key.pem"}
    return {setting: shutil.copy(Path(__file__).with_name(name), folder) for setting, name in files.items()}
