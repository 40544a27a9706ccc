"""Other real packages: rate limiters, proxy rotation, Zyte API and a browser."""
