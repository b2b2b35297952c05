"""A certificate authority for tests."""

import tempfile
from pathlib import Path

import trustme


class Authority:
    def __init__(self, folder):
        self._folder, self._ca = folder, trustme.CA()

    def settings(self, host="127.0.0.1", trusts=None, **how):
        """A daemon's TLS settings, with a new certificate for `host`."""
        folder, made = Path(tempfile.mkdtemp(dir=self._folder)), self._ca.issue_cert(host, **how)
        blobs = {
            "tls_cert": made.cert_chain_pems[0],
            "tls_key": made.private_key_pem,
            "tls_ca": (trusts or self)._ca.cert_pem,
        }
        for name, blob in blobs.items():
            blob.write_to_path(folder / name)
        return {name: str(folder / name) for name in blobs}
