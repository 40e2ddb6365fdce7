"""The fault runs. Each module in `RUNS` has a `run(options)` that yields lines of its report."""

RUNS = ("crowd", "crashes", "undos", "disks", "upsets", "clock", "limits")
