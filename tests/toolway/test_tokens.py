from concurrent.futures import ThreadPoolExecutor

import pytest

from toolway.errors import UserError
from toolway.secrets.cluster_tokens import VARIABLES, ClusterTokens, load_tokens
from toolway.secrets.secret_files import secret_file


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for variable in VARIABLES.values():
        monkeypatch.delenv(variable, raising=False)


def test_unset_tokens_are_made_once_and_only_their_owner_can_read_them(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLWAY_ADMIN_TOKEN", "given\n")
    folder = tmp_path / "data"
    with ThreadPoolExecutor(8) as pool:
        (tokens,) = set(pool.map(lambda _: load_tokens(folder, generate=True), range(8)))
    assert (tokens.admin, tokens.read_only) == ("given", "")
    assert len({tokens.cluster, tokens.retrieval, tokens.secret_key}) == 3
    modes = {path.name: path.stat().st_mode & 0o777 for path in folder.iterdir()}
    assert modes == dict.fromkeys(("cluster-token", "retrieval-token", "secret-key"), 0o600)
    assert tokens.secret_key not in repr(tokens)


def test_reading_makes_nothing(tmp_path):
    assert load_tokens(tmp_path / "absent", generate=False) == ClusterTokens()
    assert not list(tmp_path.iterdir())


def test_a_file_saved_by_an_editor_gives_the_same_token(tmp_path):
    (tmp_path / "admin-token").write_bytes(b"\xef\xbb\xbftoken\r\n")
    assert load_tokens(tmp_path, generate=False).admin == "token"


def test_a_token_that_cannot_go_in_a_header_is_refused(monkeypatch):
    monkeypatch.setenv("TOOLWAY_CLUSTER_TOKEN", "two\nlines")
    with pytest.raises(UserError, match="TOOLWAY_CLUSTER_TOKEN"):
        load_tokens(None, generate=False)


def test_a_store_whose_key_is_lost_gets_no_new_one(tmp_path):
    data = tmp_path / ".toolway"
    load_tokens(data, generate=True)
    (data / "toolway.db").touch()
    key = secret_file(data, "secret-key")
    key.unlink()
    with pytest.raises(UserError, match=f"lost its secret key, which was in {key}"):
        load_tokens(data, generate=True)
    assert not key.exists()


def test_a_secret_that_is_put_into_the_data_folder_moves_out_and_overwrites_no_other(tmp_path):
    data = tmp_path / ".toolway"
    old = load_tokens(data, generate=True).admin
    (data / "admin-token").write_text("restored")
    assert load_tokens(data, generate=True).admin == "restored"
    assert [path.name for path in data.iterdir()] == ["secrets-folder"]
    [kept] = secret_file(data, "admin-token").parent.glob("admin-token.*")
    assert kept.read_text().strip() == old


@pytest.mark.parametrize(
    ("found", "keys"), [("stray\n", "{kept},stray"), ("{kept}", "{kept}"), ("new,{kept}\n", "new,{kept}")]
)
def test_a_secret_key_that_appears_in_the_data_folder_never_locks_the_store(tmp_path, found, keys):
    data = tmp_path / ".toolway"
    kept = load_tokens(data, generate=True).secret_key
    (data / "secret-key").write_text(found.format(kept=kept))
    assert load_tokens(data, generate=True).secret_key == keys.format(kept=kept)
