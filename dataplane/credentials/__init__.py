"""What the gateway shows a backend, so that agents hold no backend secret."""

from dataplane.credentials.base import AuthHeaders, CredentialSource, NeedsConnection
from dataplane.credentials.service import Credentials, serves
from dataplane.credentials.sources import StaticSource

__all__ = ["AuthHeaders", "CredentialSource", "Credentials", "NeedsConnection", "StaticSource", "serves"]
