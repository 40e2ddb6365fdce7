"""Where a pointer may lead, before and after agents could write it."""

import time

import pytest

from gateway.system import recorded_targets
from gateway.system.recorded_targets import RecordedTargets
from gateway.system.writable_places import WritablePlaces
from tests.support.toolchains import link, put


def start(folder):
    """As a daemon does."""
    writable = WritablePlaces(folder / "places")
    return writable, RecordedTargets(folder / "targets", writable)


def give(writable, place):
    time.sleep(0.02)  # Files have a coarse clock.
    writable.remember([str(place)])


@pytest.mark.parametrize("is_seen_first", [True, False])
def test_an_earlier_link_is_followed_until_it_is_changed(tmp_path, is_seen_first):
    target, key = put(tmp_path / "dotfiles/settings"), put(tmp_path / "key")
    path = link(tmp_path / "state/settings", target)
    writable, targets = start(tmp_path)
    if is_seen_first:
        assert targets.follow(str(path)) == str(target)
    give(writable, path.parent)
    assert targets.follow(str(path)) == str(target)
    assert start(tmp_path)[1].follow(str(path)) == str(target)
    assert targets.follow(str(link(path.with_name("another"), target))) is None
    path.unlink()
    link(path, key)
    assert targets.follow(str(path)) is None
    assert start(tmp_path)[1].follow(str(path)) is None


def test_moving_a_relative_link_does_not_aim_it(tmp_path):
    put(tmp_path / "key")
    link(tmp_path / "state/a/b/link", "../../key")
    writable, targets = start(tmp_path)
    give(writable, tmp_path / "state")
    (tmp_path / "state/a/b").rename(tmp_path / "state/b")
    assert targets.follow(f"{tmp_path}/state/b/link") is None


def test_a_path_in_a_file_counts_only_from_before_an_agent_wrote_it(tmp_path):
    file, first, second = put(tmp_path / "state/rc"), str(tmp_path / "a"), str(tmp_path / "b")
    writable, targets = start(tmp_path)
    give(writable, file.parent)
    assert targets.follow(first, str(file)) == first
    file.write_text(second)
    assert (targets.follow(first, str(file)), targets.follow(second, str(file))) == (first, None)


@pytest.mark.parametrize("stored", ["", "{", "7", '[["a"]]', "[[1, 2, 3]]"])
def test_a_damaged_or_full_record_believes_less(tmp_path, stored, monkeypatch):
    monkeypatch.setattr(recorded_targets, "MAX_RECORDED", 1)
    put(tmp_path / "targets", stored)
    paths = [str(link(tmp_path / "state" / name, tmp_path)) for name in "ab"]
    writable, targets = start(tmp_path)
    assert [targets.follow(path) for path in paths] == [str(tmp_path)] * 2
    give(writable, tmp_path / "state")
    assert [start(tmp_path)[1].follow(path) for path in paths] == [str(tmp_path), None]
