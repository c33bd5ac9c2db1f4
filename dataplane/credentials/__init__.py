"""What the gateway shows a backend, so that agents hold no backend secret."""

from dataplane.credentials.proof import CredentialSource, NeedsConnection, Proof
from dataplane.credentials.service import Credentials, serves
from dataplane.credentials.sources import StaticSource

__all__ = ["CredentialSource", "Credentials", "NeedsConnection", "Proof", "StaticSource", "serves"]
