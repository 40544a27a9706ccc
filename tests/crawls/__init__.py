"""Real Scrapy crawls of sites on loopback."""
