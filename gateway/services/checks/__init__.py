"""The ASP host: providers report, and only this decides and writes."""
