"""Host rules: their spelling, what they match, and how long a question waits."""

from ipaddress import ip_address
from types import SimpleNamespace

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from gateway.core.audit import AuditLog
from gateway.core.config_file import load_config
from gateway.core.errors import Denied, Invalid
from gateway.core.host_policy import HostPolicy
from gateway.core.hosts import MAX_HOST_RULES, Destination, HostRule, kind_of, parsed
from gateway.services.network.questions import Questions


@pytest.mark.parametrize(
    ("rule", "matched", "others"),
    [
        ("A.Test.", "a.test:80 A.TEST.:443", "a.test:22 x.a.test:80 xa.test:80 a.test.x:80"),
        ("*.a.test", "x.a.test:80 x.y.a.test:443", "a.test:80 xa.test:80 x.a.test:8080"),
        ("a.test:22", "a.test:22", "a.test:80 a.test:443"),
        ("!a.test", "a.test:22 a.test:80", "x.a.test:80"),
        ("localhost:5432", "127.0.0.1:5432 [::1]:5432 [::ffff:7f00:1]:5432", "127.0.0.2:5432"),
        ("[2001:DB8:0::1]", "[2001:db8::1]:443", "[2001:db8::2]:443"),
        ("bücher.test", "xn--bcher-kva.test:80", "bucher.test:80"),
    ],
)
def test_what_a_rule_matches(rule, matched, others):
    tried = [*matched.split(), *others.split()]
    matches = HostRule.parse(rule).matches
    assert [text for text in tried if matches(Destination.parse(text))] == matched.split()


def test_what_is_no_rule():
    texts = "* *. a.*.test *a.test *.1.2.3.4 a..test -a a:0 a:65536 a: ::1 [a] [fe80::1%lo] a/b a@b"
    for text in [*texts.split(), "", "a b", "a\n", "a\0", "127.1", "0x7f000001", "a." * 127 + "a"]:
        with pytest.raises(Invalid):
            HostRule.parse(text)
    with pytest.raises(Invalid, match="at most 1024"):
        parsed(f"h{number}.test" for number in range(MAX_HOST_RULES + 1))


@given(st.text("aZ0.-_*:![]x%ü。 1", max_size=12))
def test_a_rule_has_one_spelling(text):
    try:
        rule = HostRule.parse(text)
    except Invalid:
        return
    assert HostRule.parse(str(rule)) == rule and str(rule).isascii() and " " not in str(rule)


def test_the_kinds_of_addresses():
    for kind, addresses in {
        "local": "127.9.9.9 0.0.0.0 0.1.2.3 169.254.169.254 224.0.0.1 :: ::1 fe80::1 "
        "::ffff:127.0.0.1 64:ff9b::a9fe:a9fe 2002:7f00:1::",
        "private": "10.0.0.1 172.16.0.1 192.168.0.1 100.64.0.1 fd00::1 fec0::1 ::ffff:10.0.0.1",
        "public": "11.22.33.44 2600::1 64:ff9b::b16:212c",
    }.items():
        assert {kind_of(ip_address(address)) for address in addresses.split()} == {kind}


KEY = '[keys.k]\nvariable = "OPENAI_API_KEY"\n'


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        ('profiles.p.hosts = ["http://a.test"]', "profiles.p: `hosts`"),
        ("profiles.trusted.hosts = []", "need a sandbox"),
        ('profiles.p.keys = ["absent"]', "there is no key 'absent'"),
        (f'profiles.p.keys = ["openai", "k"]\n{KEY}hosts = ["a.test"]', "the same variable"),
        (KEY + 'hosts = ["a.test:80"]', "only over TLS"),
        (KEY + 'hosts = ["a.test"]\nfile = "key"', "must start with"),
        ('keys.k = {variable = "$KEY", hosts = ["a.test"]}', "bare name"),
        (KEY + 'hosts = ["*.a.test"]', "only to exact hosts"),
        (KEY + 'hosts = ["a.test"]\nfile = "/a"\ncommand = "b"', "not both"),
        (KEY + 'hosts = ["a.test"]\ncommand = ["\\u0000"]', "NUL"),
    ],
)
def test_a_mistake_in_the_config_is_named(tmp_path, toml, cause):
    (tmp_path / "config.toml").write_text(toml)
    with pytest.raises(Invalid, match=cause):
        load_config(tmp_path / "config.toml")


async def test_a_question_waits_for_30_seconds(core, mock_clock):
    async with core.running():
        grant, told = await core.grant("a", hosts=()), []
        notices = SimpleNamespace(notify=lambda title, *_: told.append(title))
        policy = HostPolicy(core.settings, core.state)
        questions = Questions(grant, policy, AuditLog(core.log_file), notices)
        mock_clock.autojump_threshold = 0
        for _ in range(2):
            began = trio.current_time()
            with pytest.raises(Denied, match=r"gatewayd allow a a\.test:22"):
                await questions.permit(
                    core.dispatcher.authorize(grant), Destination("a.test", 22), may_ask=True
                )
            assert (trio.current_time() - began, questions.open) == (30, {})
        mock_clock.autojump_threshold = float("inf")
        assert told == ["a wants to reach a.test:22"]
