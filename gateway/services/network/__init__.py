"""The network of a grant that has host rules: its namespace, keys, questions and open ports."""
