"""Settings keep their meaning and lose their credentials."""

import tomllib

import pytest

from gateway.system.credential_filter import scrub_lines, scrub_toml, scrub_urls, scrub_xml


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:pw@a.test/x https://tok@b.test", "https://a.test/x https://b.test"),
        ("https://me:p/w@x@a.test/simple", "https://a.test/simple"),
        ("https://me@mail.test:pw@a.test/", "https://a.test/"),
        ("https://a.test:8443/@scope/", "https://a.test:8443/@scope/"),
        ("ssh://git@a.test/index", "ssh://git@a.test/index"),
        ("proxy = me:pw@a.test:3128", "proxy = a.test:3128"),
        ("https://a.test/t/tk-1/team?key=1", "https://a.test/team"),
    ],
)
def test_urls(text, expected):
    assert scrub_urls(text) == expected


@pytest.mark.parametrize(
    "secret",
    [
        "//a.test/:_authToken=S",
        "//a.test/:_password = 'S'",
        "_auth=S",
        "; //a.test/:_authToken=S",
        "# S",
        'key="-----BEGIN PRIVATE KEY-----\\nS"',
        "key[]=S",
        '"//a.test/:_authToken" "S"',
        "_auth S",
        "npmAuthIdent: me:S",
        "npmAuthToken: >-\n  S\n\n  S",
        "_auth:\n  https://a.test:\n    x: S",
        "tokens:\n- S",
        'npmScopes: {a: {"npmAuthToken":"S"}}',
        ":rubygems_api_key: S",
        "_authToken=${UNSET}",
        "note=ghp_" + "S" * 36,
        "long=" + "S" * 5000,
    ],
    ids=lambda secret: secret[:30],
)
def test_lines(secret):
    kept = [
        "@auth0:registry=https://auth.test/",
        "trusted-host = token.test other.test",
        "npmScopes:\n  auth0:\n    npmRegistryServer: https://a.test",
        "//a.test/:_authToken=${PASSED}",
    ]
    text = "\r\n".join([*kept[:2], secret, *kept[2:]])
    assert scrub_lines(text, {"PASSED"}).splitlines() == "\n".join(kept).splitlines()


def test_toml():
    text = """
    [tools]
    "npm:secretlint" = "1"  # S
    [env]
    MODE = "dev"
    GH_TOKEN = { value = "S" }
    DATABASE = "postgres://me:S@db.test/shop"
    [registries.token-team]
    index = "https://a.test"
    token = "S"
    """
    assert tomllib.loads(scrub_toml(text)) == {
        "tools": {"npm:secretlint": "1"},
        "env": {"MODE": "dev", "DATABASE": "postgres://db.test/shop"},
        "registries": {"token-team": {"index": "https://a.test"}},
    }
    with pytest.raises(ValueError):
        scrub_toml("a = " + "[" * 5000 + "]" * 5000)


def test_xml():
    mirror = "<mirrors><mirror><url>https://{}a.test</url></mirror></mirrors>"
    secrets = "<!-- S --><servers><server><id>S</id></server></servers><password>S</password>"
    text = f'<settings xmlns="urn:maven">{secrets}{mirror.format("me:S@")}</settings>'
    assert scrub_xml(text) == f"<settings>{mirror.format('')}</settings>"
