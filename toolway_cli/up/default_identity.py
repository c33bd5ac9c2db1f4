"""The identity `default`, which may use every tool of a new gateway until the first real policy arrives.

Its key file records its life: absent in a new data folder, the key while it lives, and empty ever after.
So taking the last policy away never opens the gateway again.
"""

from pathlib import Path

from toolway.cluster.members import DEFAULT_IDENTITY_SOURCE as SOURCE
from toolway.secrets.cluster_tokens import new_key
from toolway.secrets.secret_files import secret_file, secrets_folder
from toolway.v1.access_pb2 import Identity, Policy
from toolway.v1.admin_pb2 import ApplyRequest
from toolway.v1.common_pb2 import Secret
from toolway.v1.resources_pb2 import Resources
from toolway_cli import locate
from toolway_cli.admin import AdminClient
from toolway_cli.output import say

NAME = "default"


class DefaultIdentity:
    def __init__(self, admin: AdminClient, data_dir: Path) -> None:
        self._admin = admin
        self._data_dir = data_dir
        self._is_gone = False
        self.key = locate.default_key(data_dir)

    async def is_due(self, file: Resources) -> bool:
        """Ask this before the file is applied, while a new store is still empty."""
        if secret_file(self._data_dir, locate.DEFAULT_KEY).exists():
            return False
        if file.policies or any(identity.name == NAME for identity in file.identities):
            return False
        return not any([await self._admin.list(kind) for kind in ("policies", "identities", "backends")])

    async def make(self) -> None:
        key = new_key()
        resources = Resources(
            identities=[Identity(name=NAME, api_key=Secret(value=key))],
            policies=[Policy(name=NAME, subjects=[f"identity:{NAME}"], allow=["*"])],
        )
        await self._admin.call("Apply", ApplyRequest(resources=resources, source=SOURCE))
        self._record(key)

    async def retire_if_superseded(self) -> None:
        """The store has the say, since a restored one may hold a default that this folder never knew."""
        if self._is_gone:
            return
        policies = await self._admin.list("policies")
        others = [policy.name for policy in policies if policy.metadata.source != SOURCE]
        if policies and not others:
            return
        removal = ApplyRequest(resources=Resources(), source=SOURCE, prune=True)
        if (self.key or len(others) < len(policies)) and (await self._admin.call("Apply", removal)).deleted:
            reason = f"the policy {others[0]!r} decides now" if others else "its policy was deleted"
            say(f"Removed the identity {NAME!r} that could use every tool: {reason}.")
        self._record("")
        self._is_gone = True

    def look_again(self) -> None:
        self._is_gone = False

    def _record(self, key: str) -> None:
        locate.write_private(secrets_folder(self._data_dir) / locate.DEFAULT_KEY, key.encode())
        self.key = key or None
