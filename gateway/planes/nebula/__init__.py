"""The Nebula Runtime API: terminals and agents."""
