"""Timestamps in the format of RFC 3339."""

from datetime import UTC, datetime


def timestamp(moment: datetime | None = None, precision: str = "milliseconds") -> str:
    """RFC 3339, in the moment's own time zone; by default, of now in UTC."""
    return (moment or datetime.now(UTC)).isoformat(timespec=precision).replace("+00:00", "Z")


def timestamp_of(unix_time: float, precision: str = "seconds") -> str:
    return timestamp(datetime.fromtimestamp(unix_time, UTC), precision)
