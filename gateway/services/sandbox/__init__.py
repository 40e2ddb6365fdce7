"""What a grant's programs may see, and the ending of their processes."""
