"""The checks service, which is the ASP host. Providers report; only the host decides and writes."""
