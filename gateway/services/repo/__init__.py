"""All that gatewayd knows of Git. Git itself runs in a sandbox, whatever it is asked."""
