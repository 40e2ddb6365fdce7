"""What the tests share: a real daemon, and clients written apart from `gateway.client`."""
