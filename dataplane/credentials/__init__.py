"""What the gateway shows a backend, so that agents hold no backend secret."""

from dataplane.credentials.base import Authorization, CredentialSource, NeedsConnection
from dataplane.credentials.service import Credentials

__all__ = ["Authorization", "CredentialSource", "Credentials", "NeedsConnection"]
