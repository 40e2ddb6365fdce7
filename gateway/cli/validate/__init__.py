"""`gatewayd schema` and `gatewayd validate`. A frame holds secrets, so its values are not shown."""
