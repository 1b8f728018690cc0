"""Makes a TLS certificate for 127.0.0.1 and ::1."""

import trustme


def write_certificate(folder):
    """Writes the certificate and its key into `folder`, and returns the server settings that name them.

    The certificate's file ends with its authority, so a client can use the same file as its CA bundle.
    """
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1", "::1")
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    certificate.write_bytes(issued.cert_chain_pems[0].bytes() + authority.cert_pem.bytes())
    issued.private_key_pem.write_to_path(key)
    return {"ssl_certfile": str(certificate), "ssl_keyfile": str(key)}
