"""A wall clock that jumps. libfaketime changes only what the daemon sees."""

from pathlib import Path

from soaking.clients import Ee, Nebula, Pi
from soaking.rig import events, eventually, kill, owner, require, require_ended, rigged

DAY = 86_400


def library():
    places = ("lib*/faketime/libfaketimeMT.so.1", "lib/*/faketime/libfaketimeMT.so.1")
    return next((found for place in places for found in Path("/usr").glob(place)), None)


def run(options):
    require(library(), "libfaketime is not installed")
    with rigged() as daemon:
        offset, admin = daemon.base / "offset", owner(daemon)

        def jump(seconds):
            offset.with_suffix(".new").write_text(f"{seconds:+}\n")
            offset.with_suffix(".new").replace(offset)

        jump(0)
        daemon.env |= {
            "LD_PRELOAD": str(library()),
            "FAKETIME_TIMESTAMP_FILE": str(offset),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "NO_FAKE_STAT": "1",
        }
        daemon.start()
        lasting, brief = admin.grant("lasting"), admin.grant("brief", ttl_seconds=3600)
        with Pi(lasting) as pi, Ee(lasting) as ee:
            jump(400 * DAY)
            require_ended(brief)
            # The kernel's timer would fire on a real jump. Here a new expiry has it set again.
            admin.grant("later", ttl_seconds=3600)
            eventually(lambda: any(e["event"] == "grant.ended" for e in events(daemon)), "its end")
            for seconds in (400 * DAY, -400 * DAY):
                jump(seconds)
                pi.call("fs.write", path="file", content=str(seconds))
                ee.call("write", content=f"written at {seconds}")
            require(len(ee.search("written")["results"]) == 2)
        require_ended(brief)
        kill(daemon)
        daemon.start()
        require_ended(brief)
        Nebula(lasting).call("runtime.snapshot")
        yield "400 days ahead and 800 back: an expired grant stays ended, and the others go on"
