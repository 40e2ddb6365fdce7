"""The work. A service call takes an `Authority`, and knows no socket or wire code."""
