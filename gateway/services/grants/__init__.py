"""The grants that the owner makes by name, and those that last as long as one `gatewayd run`."""
