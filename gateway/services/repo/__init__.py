"""The repository service: all of gatewayd's dealings with Git, which it runs in a sandbox."""
