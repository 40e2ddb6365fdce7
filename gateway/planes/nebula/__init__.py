"""The Nebula plane: the Nebula Runtime API, by which clients drive terminals and agents."""
