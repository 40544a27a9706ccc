"""Crawl as fast as a site can comfortably bear, and no faster."""
