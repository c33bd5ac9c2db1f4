"""`up` applies only a config file that has come to rest."""

import asyncio
from types import SimpleNamespace

import pytest

from toolway_cli.up.file_sync import FileSync

pytestmark = pytest.mark.anyio


async def test_a_file_whose_save_began_while_it_was_read_is_not_applied(tmp_path, monkeypatch):
    path, applied = tmp_path / "toolway.yaml", []
    path.write_text("backends: []\npolicies: []\n")
    sync = FileSync(path, None)
    parse = sync.file.parse

    def parse_half_a_save():
        path.write_text("identities: []\n")
        return parse()

    monkeypatch.setattr(sync.file, "parse", parse_half_a_save)
    monkeypatch.setattr(sync, "_apply", lambda *_, **__: asyncio.sleep(0, applied.append(1)))
    monkeypatch.setattr(sync, "report", lambda _: asyncio.sleep(0))
    await sync._try(SimpleNamespace(), SimpleNamespace(), is_saved=True)
    assert not applied
