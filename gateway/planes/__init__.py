"""The protocols: codecs, wire types and error mapping. No work is done here."""
