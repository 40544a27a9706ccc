"""Tells the user what the crawl is waiting for, and what it did to each site."""
