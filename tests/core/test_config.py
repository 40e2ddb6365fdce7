import pytest

from gateway.core.config import Config
from gateway.core.config_file import MAX_CONFIG_BYTES, load_config
from gateway.core.errors import Invalid


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (b"lgo = 1", "lgo: unknown key"),
        (b"[log]\nkep = 1", "log.kep: unknown key"),
        (b"[log]\nkeep = 0", "log.keep"),
        (b"[pi]\nmax_request_bytes = 'big'", "pi.max_request_bytes"),
        (b"[profiles.x]\nactions = ['fly']", "profiles.x.actions"),
        (b"[profiles.x]\nwrite = ['../a']", "profiles.x.*write"),
        (b"[protected]\nsecrets = ['/a']", "protected.*secrets"),
        (b"profiles = 1", "profiles"),
        (b"[kinds.pi]\nidle = ['(']", "kinds.pi.*`idle`"),
        (b"[kinds.pi]\ninput_box = '>'", "kinds.pi.*group called `text`"),
        (b"[agents]\nprofile = 'x'", "agents.profile: there is no profile"),
        (b"[workspaces.here]", "workspaces.here: the path must start"),
        (b"[workspaces.'/a']\nprofile = 'x'", "workspaces./a.profile: there is no"),
        (b"[providers.x]\nfiles = ['*']", "providers.x.*give one of"),
        (b"[providers.x]\nlinter = 'jslint'", "providers.x.*must be one of.*eslint"),
        (b"[providers.x]\nlinter = 'eslint'\ncommand = ['x']", "providers.x.*give one of"),
        (b"[providers.eslint]\ndependencies = ['**/lib']", "providers.eslint.*takes no `"),
        (b"[providers.x]\nsarif = ['lint']", "providers.x.*`sarif` needs `files`"),
        pytest.param(b"#" * (MAX_CONFIG_BYTES + 1), "larger than", id="large"),
        (b"\n[log", "line 2|end of document"),
        ("[log]".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_mistake_names_its_file_and_key(tmp_path, text, named):
    (tmp_path / "c.toml").write_bytes(text)
    with pytest.raises(Invalid, match=f"c.toml: .*({named})"):
        load_config(tmp_path / "c.toml")


def test_a_file_from_a_windows_editor_overrides_only_what_it_gives(tmp_path):
    (tmp_path / "c.toml").write_bytes(b"\xef\xbb\xbf[profiles.reviewer]\r\nread = ['src']\r\n")
    config = load_config(tmp_path / "c.toml")
    assert (config.profile("reviewer").read, config.profile("reviewer").write) == (("src",), ())
    assert config.profile("agent") == Config().profile("agent")


def test_only_a_named_file_must_exist(tmp_path):
    assert load_config(tmp_path / "none") == Config()
    with pytest.raises(Invalid, match="No such file"):
        load_config(tmp_path / "none", required=True)
