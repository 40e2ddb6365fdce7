"""The sandbox service: what a grant's programs may see, and the checks on what they leave."""
