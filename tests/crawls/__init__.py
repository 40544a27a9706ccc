"""Real Scrapy crawls, of sites on loopback or in memory."""
