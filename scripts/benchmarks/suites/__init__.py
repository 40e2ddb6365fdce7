"""One module per suite, named after it, with a `run(options)` that yields `Row`s."""
