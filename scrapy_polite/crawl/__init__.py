"""One request's way through one crawl, and closing. Start reading at `trips.py`."""
