"""Every call that is particular to the operating system or to another program."""
