"""The `scrapy polite` command."""
