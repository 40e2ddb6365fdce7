"""gatewayd. Only `gateway.client` is public; every other module may change in any release."""

__version__ = "0.2.0"
