from datetime import UTC, datetime


def timestamp(moment: datetime | None = None, precision: str = "milliseconds") -> str:
    """RFC 3339 in UTC; by default, of now."""
    utc = (moment or datetime.now(UTC)).astimezone(UTC)
    return utc.isoformat(timespec=precision).replace("+00:00", "Z")
