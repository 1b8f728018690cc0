"""A certificate for loopback that is its own authority."""

import subprocess


def write_certificate(folder):
    """Returns the settings of a server that uses it."""
    certificate, key = str(folder / "certificate.pem"), str(folder / "key.pem")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test"
    names = ("-addext", "subjectAltName=IP:127.0.0.1,IP:::1")
    subprocess.run(
        [*command.split(), *names, "-out", certificate, "-keyout", key], check=True, capture_output=True
    )
    return {"ssl_certfile": certificate, "ssl_keyfile": key}
